/* Calls that may do nothing. Any call that no file defines fails, and says its name. */
#define HARMLESS(name) \
  long name(void) { return 0; }

/* A fat binary is read only when one of its kernels is launched. */
HARMLESS(__cudaInitModule)
HARMLESS(__cudaRegisterFatBinaryEnd)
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
HARMLESS(cublasLtDestroy)
HARMLESS(cublasLtMatmulDescDestroy)
HARMLESS(cublasLtMatmulPreferenceDestroy)
HARMLESS(cublasLtMatrixLayoutDestroy)
HARMLESS(cudaEventDestroy)
HARMLESS(cudaFreeHost)
HARMLESS(cudaGraphDestroy)
HARMLESS(cudaGraphExecDestroy)
HARMLESS(cudaStreamDestroy)

/* These only shape how a kernel would run. */
HARMLESS(cublasLtCreate)
HARMLESS(cublasLtMatmulDescCreate)
HARMLESS(cublasLtMatmulDescSetAttribute)
HARMLESS(cublasLtMatmulPreferenceCreate)
HARMLESS(cublasLtMatmulPreferenceSetAttribute)
HARMLESS(cublasLtMatrixLayoutCreate)
HARMLESS(cublasLtMatrixLayoutSetAttribute)
HARMLESS(cublasSetMathMode)
HARMLESS(cublasSetWorkspace_v2)
HARMLESS(cuFuncSetCacheConfig)
HARMLESS(cuTensorMapEncodeTiled)
HARMLESS(cudaFuncSetAttribute)
HARMLESS(cudaThreadExchangeStreamCaptureMode)

/* There is nothing to start, and no log of the driver's to follow. */
HARMLESS(cuLogsRegisterCallback)
HARMLESS(cuLogsUnregisterCallback)
HARMLESS(nvmlInit)
HARMLESS(nvmlInit_v2)
HARMLESS(nvmlInitWithFlags)
HARMLESS(nvmlShutdown)
