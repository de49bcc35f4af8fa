/* Loads and launches the kernels that are compiled at run time, with a real driver's checks. */
#include <elf.h>
#include <inttypes.h>
#include <pthread.h>
#include <sys/stat.h>

#include "nullgpu.h"

struct CUmod_st {
  void *image; /* It is NULL once the module is unloaded. */
  uint64_t digest;
  int device;
};

struct CUfunc_st {
  CUfunction older;
  CUmodule module;
  char *name;
  Kernel kernel;
  unsigned most_shared_bytes;
};

static CUfunction newest;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  int device;
  CHECK(require_this_process());
  CHECK(cuCtxGetDevice(&device));
  size_t size = cubin_size(image);
  if (!size) return refuse(CUDA_ERROR_INVALID_IMAGE, "the image is not a cubin");
  if (cubin_architecture(image) != architecture_of(device))
    return refuse(CUDA_ERROR_NO_BINARY_FOR_GPU, "the cubin is for sm_%d, and the device is sm_%d",
                  cubin_architecture(image), architecture_of(device));
  *module = malloc(sizeof(struct CUmod_st));
  (*module)->image = memcpy(malloc(size), image, size);
  (*module)->digest = hash_bytes(0, image, size);
  (*module)->device = device;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
  struct stat status;
  FILE *file = stat(path, &status) ? NULL : fopen(path, "rbe");
  if (!file) return refuse(CUDA_ERROR_FILE_NOT_FOUND, "cannot open %s", path);
  void *image = calloc(1, status.st_size + sizeof(Elf64_Ehdr));
  size_t length = fread(image, 1, status.st_size, file);
  fclose(file);
  int result = length < cubin_size(image)
                   ? refuse(CUDA_ERROR_INVALID_IMAGE, "the cubin %s is cut short", path)
                   : (int)cuModuleLoadData(module, image);
  free(image);
  return result;
}

CUresult cuModuleUnload(CUmodule module) {
  free(module->image);
  module->image = NULL;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  Kernel kernel;
  if (!module->image || !cubin_kernel(module->image, name, &kernel))
    return refuse(CUDA_ERROR_NOT_FOUND, "the module has no kernel %s", name);
  *function = malloc(sizeof(struct CUfunc_st));
  pthread_mutex_lock(&adding);
  **function = (struct CUfunc_st){newest, module, strdup(name), kernel, 48 * 1024};
  newest = *function;
  pthread_mutex_unlock(&adding);
  record("load\tname=%s\tdevice=%d", name, module->device);
  return CUDA_SUCCESS;
}

/* A library is a module of the current device here, and each of its kernels a function. */
CUresult cuLibraryLoadFromFile(CUlibrary *library, const char *path, CUjit_option *jit_options,
                               void **jit_values, unsigned jit_count, CUlibraryOption *options,
                               void **values, unsigned count) {
  CHECK(open_context());
  return cuModuleLoad((CUmodule *)library, path);
}

CUresult cuLibraryUnload(CUlibrary library) { return cuModuleUnload((CUmodule)library); }

CUresult cuLibraryGetKernelCount(unsigned *count, CUlibrary library) {
  for (*count = 0; cubin_kernel_name(((CUmodule)library)->image, *count);) ++*count;
  return CUDA_SUCCESS;
}

CUresult cuLibraryEnumerateKernels(CUkernel *kernels, unsigned count, CUlibrary library) {
  CUmodule module = (CUmodule)library;
  const char *name;
  for (unsigned n = 0; n < count && (name = cubin_kernel_name(module->image, n)); n++)
    CHECK(cuModuleGetFunction((CUfunction *)&kernels[n], module, name));
  return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
  *function = (CUfunction)kernel;
  return CUDA_SUCCESS;
}

/* A handle that came out of another process's pickle points at nothing here. */
static int require_loaded(CUfunction function) {
  CHECK(require_this_process());
  CUfunction known = newest;
  while (known && known != function) known = known->older;
  if (known && known->module->image) return CUDA_SUCCESS;
  return refuse(CUDA_ERROR_INVALID_HANDLE, "the kernel's handle is not of a loaded module");
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  CHECK(require_loaded(function));
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = function->kernel.registers; break;
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES:
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = 0; break;
    default: return refuse(CUDA_ERROR_NOT_SUPPORTED, "the attribute %d is not implemented", attribute);
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  CHECK(require_loaded(function));
  /* Triton tries an attribute that no released driver has, and falls back only on an error. */
  if (attribute >= CU_FUNC_ATTRIBUTE_MAX) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
    function->most_shared_bytes = value;
  return CUDA_SUCCESS;
}

static int write_arguments(FILE *event, CUfunction function, void **arguments) {
  for (int n = 0; n < function->kernel.parameter_count; n++) {
    uint64_t value = 0;
    size_t bytes = function->kernel.parameter_bytes[n];
    if (bytes <= sizeof value) memcpy(&value, arguments[n], bytes);
    int owner = device_holding((void *)value);
    if (owner != -1 && owner != function->module->device)
      return refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "%s was given memory of device %d", function->name,
                    owner);
    fprintf(event, owner == -1 ? " %" PRIu64 : " 0x%" PRIx64, value);
  }
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction function, void **arguments,
                          void **extra) {
  CHECK(require_loaded(function));
  const Kernel *kernel = &function->kernel;
  const char *name = function->name;
  int device = function->module->device;
  int threads = launch->blockDimX * launch->blockDimY * launch->blockDimZ;
  if (device != active_device())
    return refuse(CUDA_ERROR_INVALID_HANDLE, "%s is of device %d, which is not current", name, device);
  if (!(launch->gridDimX && launch->gridDimY && launch->gridDimZ))
    return refuse(CUDA_ERROR_INVALID_VALUE, "%s has an empty grid", name);
  if (kernel->required_threads && threads != kernel->required_threads)
    return refuse(CUDA_ERROR_INVALID_VALUE, "%s was built for another block size", name);
  if (launch->sharedMemBytes > function->most_shared_bytes)
    return refuse(CUDA_ERROR_INVALID_VALUE, "%s asks for too much shared memory", name);

  char text[LONGEST_EVENT] = "";
  FILE *event = fmemopen(text, sizeof text - 1, "w");
  fprintf(event, "launch\tname=%s\tdevice=%d\tcubin=%" PRIx64 "\tinstructions=%" PRIx64, name,
          device, function->module->digest, kernel->instructions);
  fprintf(event, "\tgrid=%ux%ux%u\tthreads=%d\tshared=%u\targuments=", launch->gridDimX,
          launch->gridDimY, launch->gridDimZ, threads, launch->sharedMemBytes);
  int status = write_arguments(event, function, arguments);
  fclose(event);
  return status ?: enqueue(launch->hStream, kernel->instructions, text);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra) {
  CUlaunchConfig launch = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream};
  return cuLaunchKernelEx(&launch, function, arguments, extra);
}
