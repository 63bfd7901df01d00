/* Side streams. Around each kernel the device is partly idle: while cuBLASLt clears its tile counter, and
 * during the last wave of tiles. Independent kernels on a second stream fill that time. */
#include <pthread.h>

#include "cuda/common/device.h"

/* With less work the host is the limit, and ordering two streams only adds to its time. With more tokens
 * there is little idle time to fill, and two streams measure slower than one. */
enum { FEWEST_TOKENS = 2048, MOST_TOKENS = 8192, FEWEST_WEIGHTS = 1 << 21 };
enum { MOST_STREAMS = 64 };

/* Each stream has its own side stream, because that stays in a graph's capture until the capture ends. */
typedef struct {
  void *streams[MOST_STREAMS];
  cudaStream_t sides[MOST_STREAMS];
  int count;
  cudaEvent_t event;
} device_streams;

static device_streams devices[TE_MAX_DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static cudaError_t find_side(device_streams *device, void *stream, void **side) {
  int index = 0;
  while (index < device->count && device->streams[index] != stream) index++;
  if (index == MOST_STREAMS) return cudaSuccess;
  if (index == device->count) {
    cudaError_t error =
        device->event ? cudaSuccess : cudaEventCreateWithFlags(&device->event, cudaEventDisableTiming);
    if (error == cudaSuccess) error = cudaStreamCreateWithFlags(&device->sides[index], cudaStreamNonBlocking);
    if (error != cudaSuccess) return error;
    device->streams[device->count++] = stream;
  }
  *side = device->sides[index];
  return cudaSuccess;
}

te_status te_cuda_side_stream(const te_context *context, int64_t tokens, int64_t weights, void **side) {
  *side = NULL;
  if (tokens < FEWEST_TOKENS || tokens > MOST_TOKENS || weights < FEWEST_WEIGHTS) return te_ok();
  pthread_mutex_lock(&lock);
  const cudaError_t error = find_side(&devices[context->device], context->stream, side);
  pthread_mutex_unlock(&lock);
  return te_cuda_check(error, "creating a side stream");
}

te_status te_cuda_wait_stream(const te_context *context, void *waiting, void *awaited) {
  cudaEvent_t event = devices[context->device].event;
  pthread_mutex_lock(&lock);
  cudaError_t error = cudaEventRecord(event, awaited);
  if (error == cudaSuccess) error = cudaStreamWaitEvent(waiting, event, 0);
  pthread_mutex_unlock(&lock);
  return te_cuda_check(error, "ordering two streams");
}
