/* The kernels of libraries that nvcc has built. A driver launches one only if it has code that fits. */
#include <dlfcn.h>
#include <inttypes.h>
#include <pthread.h>

#include "nullgpu.h"

typedef struct {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t bytes;
} Fatbin;

typedef struct {
  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t bytes;
  uint32_t unread[3], architecture;
} Image;

typedef struct {
  int magic, version;
  const Fatbin *fatbin;
} Wrapper;

typedef struct Registered {
  struct Registered *older;
  const void *host_function;
  const char *name;
  const Fatbin *fatbin;
} Registered;

enum { PTX = 1, CUBIN = 2 };

static Registered *newest;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;

/* torch's and vLLM's own libraries have tens of thousands of kernels, and are not checked. */
const Fatbin *__cudaRegisterFatBinary(const Wrapper *wrapper) {
  Dl_info library;
  if (!dladdr(wrapper, &library)) return NULL;
  const char *path = library.dli_fname;
  bool is_prebuilt = strstr(path, "/torch/lib/") || strstr(path, "-packages/");
  return is_prebuilt ? NULL : wrapper->fatbin;
}

void __cudaRegisterFunction(const Fatbin *fatbin, const void *host_function, const char *name) {
  if (!fatbin) return;
  Registered *kernel = malloc(sizeof *kernel);
  pthread_mutex_lock(&adding);
  *kernel = (Registered){newest, host_function, name, fatbin};
  newest = kernel;
  pthread_mutex_unlock(&adding);
}

static bool fits(const Image *image, int device) {
  bool is_same_family = image->architecture / 10 == device / 10;
  return image->architecture <= device && (image->kind == PTX || (image->kind == CUBIN && is_same_family));
}

int describe_registered(const void *host_function, char *fields, size_t size) {
  const Registered *kernel = newest;
  while (kernel && kernel->host_function != host_function) kernel = kernel->older;
  if (!kernel) return cudaSuccess;
  int device = architecture_of(active_device());
  const uint8_t *at = (const uint8_t *)kernel->fatbin + kernel->fatbin->header_bytes;
  const Image *best = NULL;
  for (const uint8_t *end = at + kernel->fatbin->bytes; at < end;) {
    const Image *image = (const Image *)at;
    if (fits(image, device) && (!best || image->kind > best->kind)) best = image;
    at += image->header_bytes + image->bytes;
  }
  if (!best)
    return refuse(cudaErrorNoKernelImageForDevice, "%s has no code for sm_%d", kernel->name, device);
  uint64_t code = hash_bytes(0, (const uint8_t *)best + best->header_bytes, best->bytes);
  snprintf(fields, size, "name=%s\tarchitecture=%u\tcode=%" PRIx64, kernel->name, best->architecture, code);
  return cudaSuccess;
}
