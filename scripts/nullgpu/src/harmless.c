/* Calls that may do nothing. Any call that no file defines fails, and says its name. */
#define HARMLESS(name) \
  long name(void) { return 0; }

/* The fat binaries of torch's own kernels are never read. */
HARMLESS(__cudaInitModule)
HARMLESS(__cudaRegisterFatBinary)
HARMLESS(__cudaRegisterFatBinaryEnd)
HARMLESS(__cudaRegisterFunction)
HARMLESS(__cudaRegisterVar)
HARMLESS(__cudaUnregisterFatBinary)

/* All work is already done, and each error is returned by the call that met it. */
HARMLESS(cudaEventQuery)
HARMLESS(cudaEventSynchronize)
HARMLESS(cudaGetLastError)
HARMLESS(cudaPeekAtLastError)
HARMLESS(cudaStreamQuery)
HARMLESS(cudaStreamWaitEvent)

/* Nothing is ever freed. */
HARMLESS(cublasDestroy_v2)
HARMLESS(cublasLtMatmulDescDestroy)
HARMLESS(cublasLtMatmulPreferenceDestroy)
HARMLESS(cublasLtMatrixLayoutDestroy)
HARMLESS(cudaEventDestroy)
HARMLESS(cudaFreeHost)
HARMLESS(cudaGraphDestroy)
HARMLESS(cudaGraphExecDestroy)
HARMLESS(cudaStreamDestroy)

/* These only shape how a kernel would run. */
HARMLESS(cublasLtMatmulDescCreate)
HARMLESS(cublasLtMatmulDescSetAttribute)
HARMLESS(cublasLtMatmulPreferenceCreate)
HARMLESS(cublasLtMatmulPreferenceSetAttribute)
HARMLESS(cublasLtMatrixLayoutCreate)
HARMLESS(cublasLtMatrixLayoutSetAttribute)
HARMLESS(cublasSetMathMode)
HARMLESS(cublasSetWorkspace_v2)
HARMLESS(cuFuncSetCacheConfig)
HARMLESS(cudaFuncSetAttribute)
HARMLESS(cudaThreadExchangeStreamCaptureMode)

/* There is nothing to start, and no log of the driver's to follow. */
HARMLESS(cuLogsRegisterCallback)
HARMLESS(cuLogsUnregisterCallback)
HARMLESS(nvmlInit)
HARMLESS(nvmlInit_v2)
HARMLESS(nvmlInitWithFlags)
HARMLESS(nvmlShutdown)
