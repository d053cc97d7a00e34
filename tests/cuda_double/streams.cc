// Streams, events and host functions.

#include <atomic>

#include "tests/cuda_double/machine.h"

namespace tandem::cuda_double {
namespace {

// A wait that involves a capture, on either side.
CUresult WaitInCapture(CUstream stream, const CUevent_st& event) {
  if (event.capture == nullptr || !event.capture->capturing) {
    if (stream->capture == nullptr) return CUDA_ERROR_CAPTURED_EVENT;
    stream->capture->ruined = true;
    return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  }
  if (stream->capture != nullptr && stream->capture != event.capture) {
    stream->capture->ruined = event.capture->ruined = true;
    return CUDA_ERROR_STREAM_CAPTURE_MERGE;
  }
  if (stream == &stream->context->legacy) {
    event.capture->ruined = true;
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  stream->capture = event.capture;
  stream->last_nodes.insert(event.nodes.begin(), event.nodes.end());
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  *stream = &call.machine.streams.emplace_back();
  (*stream)->context = call.context();
  (*stream)->blocking = (flags & CU_STREAM_NON_BLOCKING) == 0;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  call.Resolve(stream)->destroyed = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  *context = call.Resolve(stream)->context;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  Call call;
  TANDEM_DOUBLE_TRY(call.CheckUnsafe());
  stream = call.Resolve(stream);
  if (stream->capture != nullptr) {
    stream->capture->ruined = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return call.Await(
      [&, end = stream->queued] { return stream->finished >= end; });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  stream = call.Resolve(stream);
  if (stream->capture != nullptr || event->capture != nullptr) {
    return WaitInCapture(stream, *event);
  }
  // A copy, since recording the event again does not change this wait.
  return call.Enqueue(
      stream, {.is_ready = [copy = *event] { return copy.has_passed(); }});
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address,
                             cuuint32_t value, unsigned flags) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  if (flags != CU_STREAM_WAIT_VALUE_GEQ) return CUDA_ERROR_NOT_SUPPORTED;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const std::atomic_ref word(*reinterpret_cast<uint32_t*>(address));
  return call.Enqueue(call.Resolve(stream), {.is_ready = [word, value] {
                        return static_cast<int32_t>(word.load() - value) >= 0;
                      }});
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  const auto run = [=] {
    function(argument);
    return CUDA_SUCCESS;
  };
  return call.Enqueue(call.Resolve(stream),
                      {.run = run, .is_host_function = true});
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  *event = &call.machine.events.emplace_back();
  (*event)->context = call.context();
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  stream = call.Resolve(stream);
  if (event->context != stream->context) return CUDA_ERROR_INVALID_HANDLE;
  if (Graph* capture = BlockingCapture(call.machine, stream)) {
    capture->ruined = true;
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  *event = {event->context, stream, stream->queued, stream->capture,
            stream->last_nodes};
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.CheckUnsafe());
  if (event->capture != nullptr) {
    event->capture->ruined = true;
    return CUDA_ERROR_CAPTURED_EVENT;
  }
  return event->has_passed() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tandem::cuda_double
