/* Device and pinned memory. Copies are real, and the host crashes if it reads a device address.
 *
 * One reservation has three equal parts, each with a stretch for every device: the addresses that
 * are handed out, which are never mapped; the bytes behind them; and pinned memory.
 */
#include <pthread.h>
#include <sys/mman.h>

#include "nullgpu.h"

enum { ADDRESSES, CONTENTS, PINNED, PARTS };
#define PART_BYTES (MOST_DEVICES * DEVICE_BYTES)

static char *reservation;
static size_t handed_out[PARTS][MOST_DEVICES]; /* An address is never used a second time. */

static void reserve(void) {
  int flags = MAP_ANONYMOUS | MAP_PRIVATE | MAP_NORESERVE;
  reservation = mmap(NULL, PARTS * PART_BYTES, PROT_NONE, flags, -1, 0);
}

static bool is_in(int part, const void *address) {
  return reservation && (size_t)((char *)address - reservation) / PART_BYTES == (size_t)part;
}

int device_holding(const void *address) {
  return is_in(ADDRESSES, address) ? ((char *)address - reservation) / DEVICE_BYTES : -1;
}

static char *contents(const void *address) {
  return (char *)address + (is_in(ADDRESSES, address) ? PART_BYTES : 0);
}

static int allocate(void **address, size_t bytes, int part) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  CHECK(open_context());
  pthread_once(&once, reserve);
  bytes += -bytes % PAGE_BYTES;
  size_t *taken = &handed_out[part][active_device()];
  size_t start = bytes > DEVICE_BYTES ? 0 : __sync_fetch_and_add(taken, bytes);
  *address = reservation + part * PART_BYTES + active_device() * DEVICE_BYTES + start;
  if (reservation == MAP_FAILED || start + bytes > DEVICE_BYTES ||
      mprotect(contents(*address), bytes, PROT_READ | PROT_WRITE))
    return cudaErrorMemoryAllocation; /* It is no misuse, so it is not logged as one. */
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t bytes) { return allocate(address, bytes, ADDRESSES); }
cudaError_t cudaFree(void *address) { return open_context(); }

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
  return allocate(address, bytes, PINNED);
}

cudaError_t cudaHostGetDevicePointer(void **address, void *pinned, unsigned flags) {
  *address = pinned;
  return is_in(PINNED, pinned) ? cudaSuccess : refuse(cudaErrorInvalidValue, "it is not pinned");
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  CHECK(open_context());
  *available = *total = DEVICE_BYTES;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind) {
  memmove(contents(target), contents(source), bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes,
                            enum cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy(target, source, bytes, kind);
}

cudaError_t cudaMemcpyPeerAsync(void *target, int target_device, const void *source,
                                int source_device, size_t bytes, cudaStream_t stream) {
  return cudaMemcpy(target, source, bytes, cudaMemcpyDeviceToDevice);
}

cudaError_t cudaMemset(void *target, int byte, size_t bytes) {
  /* A benchmark zeroes a buffer of the L2 cache's size before each run. Whole pages are dropped. */
  char *start = contents(target);
  size_t whole = byte == 0 && (uintptr_t)start % PAGE_BYTES == 0 ? bytes - bytes % PAGE_BYTES : 0;
  madvise(start, whole, MADV_DONTNEED);
  memset(start + whole, byte, bytes - whole);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *target, int byte, size_t bytes, cudaStream_t stream) {
  return cudaMemset(target, byte, bytes);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
  *found = (struct cudaPointerAttributes){.device = device_holding(address)};
  if (is_in(ADDRESSES, address)) found->type = cudaMemoryTypeDevice;
  if (is_in(PINNED, address)) {
    found->type = cudaMemoryTypeHost;
    found->device = device_holding((char *)address - PINNED * PART_BYTES);
  }
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void *found, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
    return unimplemented("cuPointerGetAttribute of anything but the device pointer");
  if (!is_in(ADDRESSES, (void *)address) && !is_in(PINNED, (void *)address))
    return refuse(CUDA_ERROR_INVALID_VALUE, "a kernel cannot reach the host's memory");
  *(CUdeviceptr *)found = address;
  return CUDA_SUCCESS;
}
