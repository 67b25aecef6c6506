// GPU 0 as a backend, with memory and a stream from the CUDA driver API. Its modes:
//   stream  opens the device by ordinal, and launches on the stream
//   graph   hands over the context, and replays a captured graph
#include <cuda.h>

#include "backend.h"
#include "expect.h"

#define CUDA(call)                                                                     \
  do {                                                                                 \
    CUresult result = (call);                                                          \
    if (result != CUDA_SUCCESS) {                                                      \
      fprintf(stderr, "%s:%d: %s gave %d\n", __FILE__, __LINE__, #call, (int)result);  \
      exit(1);                                                                         \
    }                                                                                  \
  } while (0)

static fmha_device *device;
static CUdevice gpu;
static CUstream stream;
static int uses_graph;
static CUgraphExec graph;
static Work *recorded;
static const void *recorded_arguments;

fmha_device *backend_open(const char *mode) {
  uses_graph = strcmp(mode, "graph") == 0;
  EXPECT(uses_graph || strcmp(mode, "stream") == 0);

  CUcontext context;
  CUDA(cuInit(0));
  CUDA(cuDeviceGet(&gpu, 0));
  CUDA(cuDevicePrimaryCtxRetain(&context, gpu));
  CUDA(cuCtxSetCurrent(context));
  CUDA(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));

  size_t count;
  OK(fmha_device_count(&count));
  EXPECT(fmha_device_open(count, &device) == FMHA_ERROR_NO_DEVICE);
  OK(uses_graph ? fmha_device_from_context(context, &device) : fmha_device_open(0, &device));
  return device;
}

void backend_close(void) {
  if (graph) CUDA(cuGraphExecDestroy(graph));
  fmha_device_destroy(device);
  CUDA(cuStreamDestroy(stream));
  CUDA(cuDevicePrimaryCtxRelease(gpu));
}

void *backend_stream(void) { return stream; }

// Fills and copies go on the stream, since it does not wait for the default one.
void *device_zeros(size_t bytes) {
  CUdeviceptr address;
  CUDA(cuMemAlloc(&address, bytes > 0 ? bytes : 1));
  CUDA(cuMemsetD8Async(address, 0, bytes, stream));
  return (void *)(uintptr_t)address;
}

void to_device(void *address, const void *host, size_t bytes) {
  CUDA(cuMemcpyHtoDAsync((uintptr_t)address, host, bytes, stream));
  CUDA(cuStreamSynchronize(stream));
}

void to_host(void *host, const void *address, size_t bytes) {
  CUDA(cuMemcpyDtoHAsync(host, (uintptr_t)address, bytes, stream));
  CUDA(cuStreamSynchronize(stream));
}

void record(Work *work, const void *arguments) {
  recorded = work;
  recorded_arguments = arguments;
  if (!uses_graph) return;

  CUgraph captured;
  if (graph) CUDA(cuGraphExecDestroy(graph));
  CUDA(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  work(stream, arguments);
  CUDA(cuStreamEndCapture(stream, &captured));
  CUDA(cuGraphInstantiateWithFlags(&graph, captured, 0));
  CUDA(cuGraphDestroy(captured));
}

void replay(void) {
  if (uses_graph) {
    CUDA(cuGraphLaunch(graph, stream));
  } else {
    recorded(stream, recorded_arguments);
  }
  CUDA(cuStreamSynchronize(stream));
}
