// The CUDA double's driver functions for streams, events and host functions.
// simulator.h describes the double.

#include <atomic>

#include "tests/cuda_double/simulator.h"

namespace tandem::cuda_double {
namespace {

// Implements cuStreamWaitEvent when the stream is capturing, or the event was
// recorded in a capture. If the wait is allowed, the stream joins the event's
// capture, and its next node depends on the event's nodes. A wait that crosses
// the boundary of a capture fails, and invalidates the captures under way that
// it involves.
CUresult WaitInCapture(CUstream stream, const CUevent_st& event) {
  if (event.capture == nullptr || !event.capture->capturing) {
    if (stream->capture == nullptr) return CUDA_ERROR_CAPTURED_EVENT;
    stream->capture->invalidated = true;
    return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  }
  if (stream->capture != nullptr && stream->capture != event.capture) {
    stream->capture->invalidated = event.capture->invalidated = true;
    return CUDA_ERROR_STREAM_CAPTURE_MERGE;
  }
  if (stream == &stream->context->legacy) {
    event.capture->invalidated = true;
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
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  *stream = &call.simulator.streams.emplace_back();
  call.context()->AddStream(**stream);
  (*stream)->blocking = (flags & CU_STREAM_NON_BLOCKING) == 0;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  stream = call.Resolve(stream);
  stream->destroyed = true;
  --stream->hardware_queue->streams;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  *context = call.Resolve(stream)->context;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckUnsafeInCapture());
  stream = call.Resolve(stream);
  if (stream->capture != nullptr) {
    stream->capture->invalidated = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  stream->fresh_event = nullptr;
  return call.WaitUntil(
      [&, end = stream->queued] { return stream->finished >= end; });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  stream = call.Resolve(stream);
  if (stream->capture != nullptr || event->capture != nullptr) {
    return WaitInCapture(stream, *event);
  }
  // Wait for a copy, since recording the event again must not change this wait.
  return call.Enqueue(
      stream, {.is_ready = [copy = *event] { return copy.has_passed(); }});
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address,
                             cuuint32_t value, unsigned flags) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  if (flags != CU_STREAM_WAIT_VALUE_GEQ) return CUDA_ERROR_NOT_SUPPORTED;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const std::atomic_ref word(*reinterpret_cast<uint32_t*>(address));
  return call.Enqueue(call.Resolve(stream), {.is_ready = [word, value] {
                        return static_cast<int32_t>(word.load() - value) >= 0;
                      }});
}

// For the NCCL double: does as cuLaunchHostFunc, but keeps a copy of `function`
// for as long as the stream, or a graph that captures it, may call it.
CUresult TandemDoubleLaunchHostFunction(CUstream stream,
                                        const std::function<void()>* function) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  const auto run = [function = *function] {
    function();
    return CUDA_SUCCESS;
  };
  return call.Enqueue(call.Resolve(stream),
                      {.run = run, .is_host_function = true});
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  const std::function<void()> bound = [=] { function(argument); };
  return TandemDoubleLaunchHostFunction(stream, &bound);
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  *event = &call.simulator.events.emplace_back();
  (*event)->context = call.context();
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  stream = call.Resolve(stream);
  if (event->context != stream->context) return CUDA_ERROR_INVALID_HANDLE;
  if (Graph* capture = BlockingCapture(call.simulator, stream)) {
    capture->invalidated = true;
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  // An event passes through the hardware queue like any other work.
  if (const HardwareQueue& queue = *stream->hardware_queue;
      stream->capture == nullptr && queue.finished < queue.queued) {
    TANDEM_DOUBLE_RETURN_IF_ERROR(call.Enqueue(stream, {}));
  }
  *event = {event->context, stream, stream->queued, stream->capture,
            stream->last_nodes};
  stream->fresh_event = event;
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckUnsafeInCapture());
  if (event->capture != nullptr) {
    event->capture->invalidated = true;
    return CUDA_ERROR_CAPTURED_EVENT;
  }
  if (event->stream != nullptr && event->stream->fresh_event == event) {
    event->stream->fresh_event = nullptr;
    return CUDA_ERROR_NOT_READY;
  }
  return event->has_passed() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tandem::cuda_double
