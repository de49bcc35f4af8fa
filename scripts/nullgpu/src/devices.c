/* Devices, their properties and their primary contexts. */
#include <dlfcn.h>
#include <unistd.h>

#include "nullgpu.h"

typedef struct {
  int architecture, processors, shared_kib, l2_mib;
} Model;

/* These have the limits of an A100 and an H100. */
static const Model MODELS[] = {{80, 108, 164, 40}, {90, 132, 228, 50}};

struct CUctx_st {
  const Model *model;
  bool is_open;
};

enum { NVML_INVALID_ARGUMENT = 2 };

static struct CUctx_st contexts[MOST_DEVICES];
static int device_count;
static __thread CUcontext active;
static pid_t initialised_by;

__attribute__((constructor)) static void read_devices(void) {
  const char *listed = getenv("NULLGPU_DEVICES") ?: "90";
  for (char *rest = (char *)listed; *rest; rest += *rest == ',') {
    long wanted = strtol(rest, &rest, 10);
    const Model *model = NULL;
    for (size_t n = 0; n < sizeof MODELS / sizeof(Model); n++)
      if (MODELS[n].architecture == wanted) model = &MODELS[n];
    if (!model || device_count == MOST_DEVICES) {
      fprintf(stderr, "null GPU: '%s' is not up to 8 architectures, each 80 or 90\n", listed);
      _exit(2);
    }
    contexts[device_count++].model = model;
  }
}

int require_this_process(void) {
  __sync_val_compare_and_swap(&initialised_by, 0, getpid());
  if (initialised_by == getpid()) return CUDA_SUCCESS;
  return refuse(CUDA_ERROR_NOT_INITIALIZED, "this is a fork of a process that had started CUDA");
}

static int require_device(int device) {
  CHECK(require_this_process());
  if (0 <= device && device < device_count) return CUDA_SUCCESS;
  return refuse(CUDA_ERROR_INVALID_DEVICE, "there is no device %d", device);
}

int active_device(void) { return active ? active - contexts : -1; }
int open_context(void) { return active ? require_this_process() : cudaSetDevice(0); }
int architecture_of(int device) { return contexts[device].model->architecture; }

static int answer(int *place, int value) {
  *place = value;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) { return require_this_process(); }
CUresult cuDriverGetVersion(int *version) { return answer(version, CUDA_VERSION); }
cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDA_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDA_VERSION); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { return answer(can, false); }

/* NVML answers without starting CUDA, which is why vLLM asks it. */
static void name_of(const Model *model, char *name, size_t size) {
  /* The name is in every key of a GPU, so nothing that is timed here can reach a real card. */
  snprintf(name, size, "cachekit null GPU sm_%d", model->architecture);
}
int nvmlDeviceGetCount_v2(int *count) { return answer(count, device_count); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, CUcontext *device) {
  if (index >= device_count) return NVML_INVALID_ARGUMENT;
  *device = &contexts[index];
  return 0;
}
int nvmlDeviceGetName(CUcontext device, char *name, unsigned size) {
  name_of(device->model, name, size);
  return 0;
}
int nvmlDeviceGetCudaComputeCapability(CUcontext device, int *major, int *minor) {
  *major = device->model->architecture / 10;
  return answer(minor, device->model->architecture % 10);
}
int nvmlDeviceGetMemoryInfo(CUcontext device, size_t total_free_used[3]) {
  memcpy(total_free_used, (size_t[]){DEVICE_BYTES, DEVICE_BYTES, 0}, 3 * sizeof(size_t));
  return 0;
}

/* torch lists a device's other processes when it runs out of memory. */
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **device) { return 0; }
int nvmlDeviceGetComputeRunningProcesses(void *device, int *count) { return answer(count, 0); }

CUresult cuDeviceGetCount(int *count) {
  CHECK(require_this_process());
  return answer(count, device_count);
}
cudaError_t cudaGetDeviceCount(int *count) { return (int)cuDeviceGetCount(count); }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  CHECK(require_device(ordinal));
  return answer(device, ordinal);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  CHECK(require_device(device));
  *context = &contexts[device];
  if (!__atomic_exchange_n(&contexts[device].is_open, true, __ATOMIC_SEQ_CST))
    record("context\tdevice=%d", device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_open) {
  CHECK(require_device(device));
  *flags = 0;
  return answer(is_open, contexts[device].is_open);
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = active;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  active = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  if (!active) return refuse(CUDA_ERROR_INVALID_CONTEXT, "the thread has no context");
  return answer(device, active_device());
}

cudaError_t cudaSetDevice(int device) { return (int)cuDevicePrimaryCtxRetain(&active, device); }

cudaError_t cudaGetDevice(int *device) {
  CHECK(require_this_process());
  return answer(device, active ? active_device() : 0);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  CHECK(require_device(device));
  const Model *model = contexts[device].model;
  *properties = (struct cudaDeviceProp){
      .major = model->architecture / 10,
      .minor = model->architecture % 10,
      .multiProcessorCount = model->processors,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .regsPerBlock = 1 << 16,
      .regsPerMultiprocessor = 1 << 16,
      .sharedMemPerBlock = 48 * 1024,
      .sharedMemPerBlockOptin = (model->shared_kib - 1) * 1024,
      .sharedMemPerMultiprocessor = model->shared_kib * 1024,
      .l2CacheSize = model->l2_mib * 1024 * 1024,
      .totalGlobalMem = DEVICE_BYTES,
      .memoryBusWidth = 5120,
      .unifiedAddressing = true,
      .cooperativeLaunch = true,
      .pciBusID = device + 1,
  };
  name_of(model, properties->name, sizeof properties->name);
  uint64_t serial_number = hash_variable(device, "HOME");
  memcpy(properties->uuid.bytes, &serial_number, sizeof serial_number);
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  struct cudaDeviceProp has;
  CHECK(cudaGetDeviceProperties(&has, device));
#define ATTRIBUTE(name, known) \
  if (attribute == CU_DEVICE_ATTRIBUTE_##name) return answer(value, known)
  ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR, has.major);
  ATTRIBUTE(COMPUTE_CAPABILITY_MINOR, has.minor);
  ATTRIBUTE(MULTIPROCESSOR_COUNT, has.multiProcessorCount);
  ATTRIBUTE(WARP_SIZE, has.warpSize);
  ATTRIBUTE(MAX_THREADS_PER_BLOCK, has.maxThreadsPerBlock);
  ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR, has.maxThreadsPerMultiProcessor);
  ATTRIBUTE(MAX_GRID_DIM_X, has.maxGridSize[0]);
  ATTRIBUTE(MAX_GRID_DIM_Y, has.maxGridSize[1]);
  ATTRIBUTE(MAX_GRID_DIM_Z, has.maxGridSize[2]);
  ATTRIBUTE(MAX_REGISTERS_PER_BLOCK, has.regsPerBlock);
  ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK, has.sharedMemPerBlock);
  ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, has.sharedMemPerBlockOptin);
  ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, has.sharedMemPerMultiprocessor);
  ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH, has.memoryBusWidth);
  ATTRIBUTE(CLOCK_RATE, 1500 * 1000);
  ATTRIBUTE(MEMORY_CLOCK_RATE, 2000 * 1000);
  return refuse(CUDA_ERROR_NOT_SUPPORTED, "the device attribute %d is not implemented", attribute);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  return (int)cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *outcome) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (outcome)
    *outcome = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}
