#include "tandem/core/cuda/stream/event_state.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "tandem/core/async/user_code.h"

namespace tandem::cuda {

EventState::EventState(GpuStream& stream, bool is_lazy)
    : context_(stream.context()),
      stream_(stream.handle()),
      is_lazy_(is_lazy),
      stream_owner_(Ref<GpuStream>::Share(&stream)) {
  set_awaits_library(true);
}

Event EventState::Record(GpuStream& stream, bool always_poll) {
  auto state =
      Ref<EventState>::Adopt(new EventState(stream, /*is_lazy=*/false));
  std::optional<absl::Status> failure;
  if (!HostFunctionScope::active()) {
    const MutexLock lock(state->mutex_);
    failure = state->TryToRecord();
  }
  if (failure) return Event(*std::move(failure));
  // From a host function, have the poller record the event soon: the longer
  // that is put off, the more later work the event covers.
  if (always_poll || HostFunctionScope::active()) state->OnCallbackAdded();
  return Event::FromState(std::move(state));
}

Ref<EventState> EventState::NewLazy(GpuStream& stream) {
  return Ref<EventState>::Adopt(new EventState(stream, /*is_lazy=*/true));
}

void EventState::RecordNow() {
  if (FailIfInherited()) return;
  const MutexLock lock(mutex_);
  // After a failure the event still needs recording, so a poll meets it again.
  if (!IsFinal() && needs_recording_) TryToRecord();
}

EventState::~EventState() {
  if (event_ != nullptr) context_.ReturnEvent(event_);
}

void EventState::Poll() {
  if (HostFunctionScope::active()) return;
  const MutexLock lock(mutex_);
  if (IsFinal()) return;
  std::optional<absl::Status> outcome = QueryOutcome();
  if (!outcome) return;
  stream_owner_ = nullptr;
  if (event_ != nullptr) context_.ReturnEvent(std::exchange(event_, nullptr));
  const internal::DeferUserCode defer(context_.callbacks());
  Finalize(*std::move(outcome));
}

std::optional<absl::Status> EventState::QueryOutcome() {
  if (needs_recording_) {
    std::optional<absl::Status> failure = TryToRecord();
    if (failure || needs_recording_) return failure;
  }
  const CUresult result = context_.Call(&Driver::cuEventQuery, event_);
  if (result == CUDA_ERROR_NOT_READY) return std::nullopt;
  if (result == CUDA_ERROR_CAPTURED_EVENT) {
    // Another thread began and ended a capture around the cuEventRecord, so
    // neither check in TryToRecord saw it.
    needs_recording_ = true;
    return std::nullopt;
  }
  return context_.Check(result, "cuEventQuery");
}

std::optional<absl::Status> EventState::TryToRecord() {
  // Do this before recording: the stream must not hand out an event that has
  // been recorded before the caller's work.
  if (is_lazy_) stream_owner_->TakeLazyEvent(this);
  uint64_t capture_id = stream_owner_->CaptureId();
  // A lazy event stands for ordinary work, so it must stay out of any graph.
  if (is_lazy_ && capture_id != 0) capture_id = Context::kBlockedByCapture;
  // During a capture the event is recorded only once, for the streams of that
  // capture to wait for, and not at all if the stream is blocked.
  if (capture_id != 0 &&
      (capture_id_ != 0 || capture_id == Context::kBlockedByCapture)) {
    if (capture_id_ == 0) capture_id_ = capture_id;
    return std::nullopt;
  }
  absl::Status status;
  if (event_ == nullptr) {
    const absl::StatusOr<CUevent> event = context_.TakeEvent();
    status = event.status();
    event_ = event.value_or(nullptr);
  }
  if (status.ok()) {
    status = context_.Check(
        context_.CallCaptureSafe(&Driver::cuEventRecord, event_, stream_),
        "cuEventRecord");
  }
  if (!status.ok()) {
    // The error makes the future final, which promises that the work no longer
    // touches its buffers. So wait for that work first.
    if (capture_id == 0) context_.Call(&Driver::cuStreamSynchronize, stream_);
    return status;
  }
  capture_id_ = capture_id;
  // Check again: another thread may have begun a capture meanwhile, and
  // querying an event of that capture would invalidate it.
  needs_recording_ = capture_id != 0 || stream_owner_->CaptureId() != 0;
  return std::nullopt;
}

bool EventState::MakeStreamWait(GpuStream& stream, uint64_t capture_id) {
  const MutexLock lock(mutex_);
  if (IsFinal()) return true;
  if (needs_recording_ && TryToRecord()) return false;
  if (needs_recording_) {
    // The event cannot be recorded for now. A stream that is capturing must not
    // wait for work outside its graph, and any other waits in another way.
    if (capture_id_ == Context::kBlockedByCapture) {
      return capture_id != 0 && !is_lazy_;
    }
    // The recording raced with the start of a capture.
    if (capture_id_ == 0) return false;
    // Work of another capture is not running, so there is nothing to wait for.
    if (capture_id != 0 && capture_id != capture_id_) return true;
    // By waiting, `stream` joins the event's capture, unless that has ended.
    if (stream_owner_->CaptureId() != capture_id_) return false;
    stream.AllowCapture();
  } else if (capture_id != 0) {
    return false;  // A graph cannot wait for work outside it.
  }
  return stream.context().Call(&Driver::cuStreamWaitEvent, stream.handle(),
                               event_, 0) == CUDA_SUCCESS;
}

void EventState::Drive(Deadline deadline) {
  // A host function may not call CUDA, so the poller must query the event.
  if (HostFunctionScope::active()) return OnCallbackAdded();
  // Poll without a pause for this long, and then sleep between polls.
  constexpr absl::Duration kSpinTime = absl::Microseconds(20);
  const Stopwatch waited;
  for (Poll(); !IsFinal() && !deadline.Expired(); Poll()) {
    if (waited.Elapsed() < kSpinTime) continue;
    absl::SleepFor(
        std::min(PollInterval(waited.Elapsed()), deadline.Remaining()));
  }
}

void EventState::OnCallbackAdded() {
  context_.poller().Watch(Ref<internal::FutureState>::Share(this), stream_);
}

}  // namespace tandem::cuda
