/* What the parts of the null GPU share. It reads these variables:
 *
 *   NULLGPU_DEVICES  The architecture of each device, as in "90" or "90,80".
 *   NULLGPU_LOG      A file that gets one line for each event.
 *   NULLGPU_SEED     Decides how long each kernel "takes". The default is $HOME, so that machines
 *                    which tune for themselves tend to disagree.
 */
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The driver and the runtime give the same numbers to the errors that are used here. */
#define CHECK(call) \
  do { \
    int status_ = (call); \
    if (status_) return status_; \
  } while (0)

enum { MOST_DEVICES = 8, LONGEST_EVENT = 8192, PAGE_BYTES = 4096 };
#define DEVICE_BYTES ((size_t)64 << 30)

/* log.c. An event is tab-separated `name=value` fields. */
void record(const char *format, ...) __attribute__((format(printf, 1, 2)));
int refuse(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
int unimplemented(const char *function);
uint64_t hash_bytes(uint64_t seed, const void *bytes, size_t count);
uint64_t hash_variable(uint64_t seed, const char *name);

/* devices.c */
int require_this_process(void);
int active_device(void); /* The device of this thread's context, or -1. */
int open_context(void);  /* The runtime does this by itself, on the first call that needs one. */
int architecture_of(int device);

/* memory.c */
int device_holding(const void *address); /* It is -1 for any other address. */

/* streams.c. Work with the same identity takes the same time. */
int enqueue(cudaStream_t stream, uint64_t identity, const char *event);

/* fatbin.c. It writes the fields of a kernel that nvcc has built, and nothing for one of torch's. */
int describe_registered(const void *host_function, char *fields, size_t size);

/* cubin.c */
enum { MOST_PARAMETERS = 256 };
typedef struct {
  uint64_t instructions; /* A hash of them alone. The whole file also holds the source's path. */
  int registers, required_threads, parameter_count, parameter_bytes[MOST_PARAMETERS];
} Kernel;
size_t cubin_size(const void *image); /* It is 0 for anything that is not a cubin. */
int cubin_architecture(const void *image);
const char *cubin_kernel_name(const void *image, unsigned number); /* NULL after the last. */
bool cubin_kernel(const void *image, const char *name, Kernel *kernel);
