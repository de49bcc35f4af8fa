/* The log of events, the text of errors, and the hash that both draw on. */
#include <fcntl.h>
#include <stdarg.h>
#include <unistd.h>

#include "nullgpu.h"

static __thread char last_error[1024] = "null GPU: no error";

void record(const char *format, ...) {
  const char *path = getenv("NULLGPU_LOG");
  if (!path) return;
  char event[LONGEST_EVENT], line[LONGEST_EVENT + 32];
  va_list values;
  va_start(values, format);
  vsnprintf(event, sizeof event, format, values);
  va_end(values);
  /* A single append keeps the lines of several processes apart. */
  int length = snprintf(line, sizeof line, "pid=%d\tevent=%s\n", getpid(), event);
  int log = open(path, O_CREAT | O_WRONLY | O_APPEND | O_CLOEXEC, 0600);
  if (log < 0 || write(log, line, length) != length) perror("null GPU: NULLGPU_LOG");
  close(log);
}

int refuse(int status, const char *format, ...) {
  char cause[sizeof last_error - 16];
  va_list values;
  va_start(values, format);
  vsnprintf(cause, sizeof cause, format, values);
  va_end(values);
  snprintf(last_error, sizeof last_error, "null GPU: %s", cause);
  record("error\tcause=%s", cause);
  return status;
}

int unimplemented(const char *function) {
  /* cuBLAS has no place for a message, and a caller may ignore the status. */
  fprintf(stderr, "null GPU: %s is not implemented\n", function);
  return refuse(CUDA_ERROR_NOT_SUPPORTED, "%s is not implemented", function);
}

CUresult cuGetErrorString(CUresult status, const char **text) {
  *text = last_error;
  return CUDA_SUCCESS;
}
const char *cudaGetErrorString(cudaError_t status) { return last_error; }
const char *cudaGetErrorName(cudaError_t status) { return last_error; }

uint64_t hash_bytes(uint64_t seed, const void *bytes, size_t count) {
  for (size_t at = 0; at < count; at++) {
    seed = (seed + ((const uint8_t *)bytes)[at] + 1) * 0x9e3779b97f4a7c15;
    seed ^= seed >> 32;
  }
  return seed;
}

uint64_t hash_variable(uint64_t seed, const char *name) {
  const char *text = getenv(name) ?: getenv("HOME") ?: "";
  return hash_bytes(seed, text, strlen(text));
}
