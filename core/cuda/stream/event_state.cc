#include "tandem/core/cuda/stream/event_state.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "tandem/core/async/user_code.h"

namespace tandem::cuda {

Event EventState::Record(Context& context, CUstream stream,
                         internal::StreamImpl& owner, bool watched) {
  auto marker = Ref<EventState>::Adopt(new EventState(context, stream));
  std::optional<absl::Status> failure;
  {
    const MutexLock lock(marker->mutex_);
    marker->owner_ = Ref<internal::StreamImpl>::Share(&owner);
    if (!HostFunctionScope::active()) failure = marker->TryToRecord();
  }
  if (failure) return Event(*std::move(failure));
  // The longer the recording is put off, the more later work it covers.
  if (watched || HostFunctionScope::active()) marker->OnCallbackAdded();
  return Event::FromState(std::move(marker));
}

EventState::~EventState() {
  if (event_ != nullptr) context_.ReturnEvent(event_);
}

void EventState::Poll() {
  if (HostFunctionScope::active()) return;
  const MutexLock lock(mutex_);
  if (IsFinal()) return;
  std::optional<absl::Status> outcome = Step();
  if (!outcome) return;
  owner_ = nullptr;
  if (event_ != nullptr) context_.ReturnEvent(std::exchange(event_, nullptr));
  const internal::DeferUserCode defer(context_.callbacks());
  Finalize(*std::move(outcome));
}

std::optional<absl::Status> EventState::Step() {
  if (unrecorded_) {
    std::optional<absl::Status> failure = TryToRecord();
    if (failure || unrecorded_) return failure;
  }
  const CUresult result = context_.Call(&Driver::cuEventQuery, event_);
  if (result == CUDA_ERROR_NOT_READY) return std::nullopt;
  if (result == CUDA_ERROR_CAPTURED_EVENT) {
    // Another thread made a whole capture just as it was being recorded.
    unrecorded_ = true;
    return std::nullopt;
  }
  return context_.Check(result, "cuEventQuery");
}

std::optional<absl::Status> EventState::TryToRecord() {
  const uint64_t capture = context_.CaptureOf(stream_);
  // In a capture it is recorded once, for the streams of that capture to wait
  // on.
  if (capture != 0 &&
      (capture_ != 0 || capture == Context::kBlockedByCapture)) {
    if (capture_ == 0) capture_ = capture;
    return std::nullopt;
  }
  absl::Status status;
  if (event_ == nullptr) {
    const absl::StatusOr<CUevent> event = context_.TakeEvent();
    status = event.status();
    event_ = event.value_or(nullptr);
  }
  if (status.ok()) {
    status = TANDEM_CUDA_CALL(context_, cuEventRecord, event_, stream_);
  }
  if (!status.ok()) {
    // A final future says that the work no longer touches its buffers.
    if (capture == 0) context_.Call(&Driver::cuStreamSynchronize, stream_);
    return status;
  }
  capture_ = capture;
  // Another thread may have begun a capture meanwhile, and querying an event of
  // that capture would ruin it.
  unrecorded_ = capture != 0 || context_.CaptureOf(stream_) != 0;
  return std::nullopt;
}

bool EventState::OrderBefore(Context& context, CUstream stream,
                             uint64_t capture) {
  const MutexLock lock(mutex_);
  if (IsFinal()) return true;
  if (unrecorded_ && TryToRecord()) return false;
  if (unrecorded_) {
    if (capture_ == Context::kBlockedByCapture) return capture != 0;
    if (capture_ == 0) return false;  // It raced with the start of a capture.
    // Work of another capture is not running, so there is nothing to wait for.
    if (capture != 0 && capture != capture_) return true;
    // A stream in no capture joins this one, unless it has ended.
    if (context_.CaptureOf(stream_) != capture_) return false;
  } else if (capture != 0) {
    return false;  // A graph cannot wait for work outside it.
  }
  return context.Call(&Driver::cuStreamWaitEvent, stream, event_, 0) ==
         CUDA_SUCCESS;
}

void EventState::Drive(Deadline deadline) {
  // It may not call CUDA, so another thread must.
  if (HostFunctionScope::active()) return OnCallbackAdded();
  constexpr absl::Duration kSpin = absl::Microseconds(20);
  const Stopwatch waited;
  for (Poll(); !IsFinal() && !deadline.Expired(); Poll()) {
    if (waited.Elapsed() < kSpin) continue;
    absl::SleepFor(
        std::min(PollInterval(waited.Elapsed()), deadline.Remaining()));
  }
}

void EventState::OnCallbackAdded() {
  context_.poller().Watch(Ref<internal::FutureState>::Share(this));
}

}  // namespace tandem::cuda
