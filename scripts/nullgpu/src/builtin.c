/* The kernels that are built into a library, and cuBLAS. They are logged by their shapes. */
#include "nullgpu.h"

/* nvcc turns `kernel<<<...>>>()` into a push, and the kernel's host side into a pop and a launch. */
static __thread cudaLaunchConfig_t pending;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
  pending = (cudaLaunchConfig_t){grid, block, shared_bytes, stream};
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream) {
  *grid = pending.gridDim;
  *block = pending.blockDim;
  *shared_bytes = pending.dynamicSmemBytes;
  *stream = pending.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *host_function) {
  *kernel = host_function;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *launch, const void *kernel, void **arguments) {
  CHECK(open_context());
  /* Libraries are loaded at whole pages, so this is the same in every process. */
  size_t place = (uintptr_t)kernel % PAGE_BYTES;
  dim3 grid = launch->gridDim;
  char event[LONGEST_EVENT], fields[LONGEST_EVENT / 2];
  sprintf(fields, "place=%zu", place);
  CHECK(describe_registered(kernel, fields, sizeof fields));
  sprintf(event, "builtin\t%s\tdevice=%d\tgrid=%ux%ux%u", fields, active_device(), grid.x, grid.y,
          grid.z);
  return enqueue(launch->stream, place, event);
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  cudaLaunchConfig_t launch = {grid, block, shared_bytes, stream};
  return cudaLaunchKernelExC(&launch, kernel, arguments);
}
extern __typeof(cudaLaunchKernel) __cudaLaunchKernel __attribute__((alias("cudaLaunchKernel")));

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  CHECK(open_context());
  int architecture = architecture_of(active_device());
  *attributes = (struct cudaFuncAttributes){
      .numRegs = 64, .maxThreadsPerBlock = 1024, .binaryVersion = architecture, .ptxVersion = architecture};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned flags) {
  *blocks = 1;
  return cudaSuccess;
}

/* The rest is declared without cuBLAS's header, and only as far as the last argument that is read. */
typedef struct {
  cudaStream_t stream;
} Blas;

int cublasCreate_v2(Blas **handle) {
  *handle = calloc(1, sizeof(Blas));
  return open_context();
}

int cublasSetStream_v2(Blas *handle, cudaStream_t stream) {
  handle->stream = stream;
  return 0;
}

int cublasGemmEx(Blas *handle, int transposes_a, int transposes_b, int m, int n, int k) {
  char event[96];
  int length = sprintf(event, "gemm\tsizes=%dx%dx%d", m, n, k);
  return enqueue(handle->stream, hash_bytes(0, event, length), event);
}
#define AS_GEMM(name) extern __typeof(cublasGemmEx) name __attribute__((alias("cublasGemmEx")))
AS_GEMM(cublasGemmStridedBatchedEx);
AS_GEMM(cublasSgemm_v2);
AS_GEMM(cublasSgemmEx);
AS_GEMM(cublasSgemmStridedBatched);

int cublasGetMathMode(Blas *handle, int *mode) {
  *mode = 0;
  return 0;
}

size_t cublasLtGetVersion(void) { return CUDA_VERSION * 10; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, void *a_layout, void *b,
                   void *b_layout, void *beta, void *c, void *c_layout, void *d, void *d_layout,
                   void *algorithm, void *workspace, size_t workspace_bytes, cudaStream_t stream) {
  return enqueue(stream, 0, "gemm");
}
