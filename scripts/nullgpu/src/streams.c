/* Streams, events and CUDA graphs. Work is finished as it is enqueued, and advances one clock. */
#include "nullgpu.h"

typedef struct Work {
  struct Work *next;
  uint64_t identity;
  char *event;
} Work;

struct CUgraph_st {
  Work *first, **end;
  size_t length;
};

struct CUstream_st {
  cudaGraph_t recording;
  int device;
};

struct CUevent_st {
  uint64_t microseconds;
};

static uint64_t clock_microseconds;
static int captures_under_way;

static bool is_default(cudaStream_t stream) {
  return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

static cudaGraph_t recording_of(cudaStream_t stream) {
  return is_default(stream) ? NULL : stream->recording;
}

int enqueue(cudaStream_t stream, uint64_t identity, const char *event) {
  cudaGraph_t graph = recording_of(stream);
  if (graph) {
    Work *work = *graph->end = malloc(sizeof(Work));
    *work = (Work){.identity = identity, .event = strdup(event)};
    graph->end = &work->next;
    graph->length++;
  } else {
    /* A benchmark repeats a kernel for a fixed time, so slow kernels make it short. */
    __sync_fetch_and_add(&clock_microseconds, 8000 + hash_variable(identity, "NULLGPU_SEED") % 8000);
    record("%s\tstream=%d", event, is_default(stream) ? -1 : stream->device);
  }
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
  *stream = calloc(1, sizeof(struct CUstream_st));
  (*stream)->device = active_device();
  return open_context();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  *lowest = 0;
  *highest = -3;
  return cudaSuccess;
}

static int synchronize(bool is_captured) {
  if (!is_captured) return open_context();
  return refuse(cudaErrorStreamCaptureUnsupported, "a capture cannot wait for the device");
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronize(recording_of(stream)); }
cudaError_t cudaDeviceSynchronize(void) { return synchronize(captures_under_way); }

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  *event = calloc(1, sizeof(struct CUevent_st));
  return open_context();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  /* The tick keeps a benchmark of nothing from dividing by zero. */
  event->microseconds = __sync_add_and_fetch(&clock_microseconds, 1);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = (int64_t)(end->microseconds - start->microseconds) / 1000.0;
  record("timing");
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  cudaGraph_t graph = stream->recording = calloc(1, sizeof(struct CUgraph_st));
  graph->end = &graph->first;
  __sync_fetch_and_add(&captures_under_way, 1);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  *graph = stream->recording;
  stream->recording = NULL;
  __sync_fetch_and_sub(&captures_under_way, 1);
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
  cudaGraph_t recording = recording_of(stream);
  *status = recording ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) *id = (uintptr_t)recording;
  if (graph) *graph = recording;
  if (dependency_count) *dependency_count = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  return cudaStreamGetCaptureInfo(stream, status, NULL, NULL, NULL, NULL, NULL);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = graph->length;
  return nodes ? unimplemented("cudaGraphGetNodes of more than their number") : cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  *executable = (cudaGraphExec_t)graph;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  record("replay");
  for (Work *work = ((cudaGraph_t)executable)->first; work; work = work->next)
    CHECK(enqueue(stream, work->identity, work->event));
  return cudaSuccess;
}
