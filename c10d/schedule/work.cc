#include "tandem/c10d/schedule/work.h"

#include <algorithm>

#include "tandem/c10d/schedule/scheduler.h"
#include "tandem/core/status.h"

namespace tandem::c10d {

[[gnu::always_inline]] inline void Work::EnterStage(Stage stage,
                                                    Event awaited_event) {
  stage_ = stage;
  call_.ready = std::move(awaited_event);
  event_has_callback_ = false;
}

[[gnu::always_inline]] inline bool Work::PollEvent() {
  if (awaited_event().IsReady()) return !awaited_event().HasFailed();
  if (!std::exchange(event_has_callback_, true)) NotifyWhenEventIsReady();
  return false;
}

[[gnu::always_inline]] inline bool Work::PollEventOrOrderStream(
    const Stream& stream) {
  return (!stream.is_cpu() && !awaited_event().HasFailed() &&
          internal::TryWaitOn(awaited_event(), stream)) ||
         PollEvent();
}

void Work::Release() {
  call_.buffers.Clear();
  if (call_.operation.is_captured()) call_.operation.capture_stream = {};
  EnterStage(Stage::kDone, Event());
}

void Work::Start(uint64_t number, const Stream& stream) {
  Reset();
  number_ = number;
  issued_ticks_ = 0;
  stage_ = Stage::kWaiting;
  event_has_callback_ = awaits_backend_ = backend_is_done_ = false;
  is_queued_.store(false, std::memory_order_relaxed);
  is_direct_ = stream.is_cpu() && call_.buffers.AreAllInPlace() &&
               call_.ready.IsReady() && !call_.ready.HasFailed();
}

absl::StatusOr<bool> Work::StepThroughStages(Backend& backend,
                                             const Stream& stream) {
  const Stage before = stage_;
  if (stage_ == Stage::kWaiting) {
    if (!PollEventOrOrderStream(stream)) return StopAtEvent(before);
    EnterStage(Stage::kPacking, call_.buffers.CopyIn());
  }
  if (stage_ == Stage::kPacking) {
    if (!PollEventOrOrderStream(stream)) return StopAtEvent(before);
    stage_ = Stage::kRunning;
    backend.Begin(call_.operation);
  }
  if (stage_ == Stage::kRunning) {
    TANDEM_ASSIGN_OR_RETURN(const Progress progress,
                            backend.Advance(call_.operation));
    awaits_backend_ = progress < Progress::kQueued;
    if (awaits_backend_) {
      return progress == Progress::kMoved || stage_ != before;
    }
    backend_is_done_ = progress == Progress::kDone;
    EnterStage(Stage::kFinishing, call_.buffers.CopyOut());
    if (!stream.is_cpu()) {
      if (!awaited_event().HasFailed()) {
        EnterStage(Stage::kFinishing, stream.Record());
      }
      // Release the buffers early. The backend's stream is recorded on them, so
      // the allocator reuses them only in that stream's order.
      call_.buffers.Clear();
    }
    is_queued_.store(true);
  }
  if (!PollEvent()) return StopAtEvent(before);
  // The stream has passed an operation that was kQueued. The backend has yet to
  // confirm that it succeeded.
  if (!backend_is_done_) {
    TANDEM_ASSIGN_OR_RETURN(const Progress progress,
                            backend.Advance(call_.operation));
    backend_is_done_ = progress == Progress::kDone;
    awaits_backend_ = !backend_is_done_;
  }
  if (backend_is_done_) stage_ = Stage::kDone;
  return stage_ != before;
}

void Work::Describe(OperationRecord::State state, int64_t now_ticks,
                    OperationRecord& record) const {
  const Operation& operation = call_.operation;
  record.signature = operation.signature;
  record.bytes = std::max(operation.input.size(), operation.output.size());
  for (const Transfer& transfer : operation.transfers) {
    record.bytes += transfer.bytes.size();
  }
  record.peer =
      operation.transfers.size() == 1 ? operation.transfers[0].peer : -1;
  record.state = state;
  record.issued_nanos = issued_ticks_ == 0 ? now_ticks : issued_ticks_;
  record.ended_nanos = now_ticks;
}

void Work::Finish(absl::Status status) {
  if (call_.sender != nullptr && status.ok()) {
    *call_.sender = call_.operation.transfers[0].peer;
  }
  Release();
  Finalize(std::move(status));
}

void Work::Poll() { scheduler_->Advance(); }

bool Work::OrderOnDevice(const Stream& stream) {
  return scheduler_->OrderOnDevice(*this, stream);
}

void Work::Drive(Deadline deadline) {
  scheduler_->DriveAsWaiter(deadline, [this] { return IsFinal(); });
}

void Work::OnCallbackAdded() { scheduler_->WakeHelper(); }

void Work::NotifyWhenEventIsReady() {
  awaited_event().OnReady(
      [weak = std::weak_ptr(scheduler_)](const absl::Status&) {
        if (const auto scheduler = weak.lock()) {
          scheduler->backend_->doorbell().NotifyAll();
        }
      });
}

absl::StatusOr<bool> Work::StopAtEvent(Stage before) const {
  if (awaited_event().HasFailed()) return awaited_event().Wait();
  return stage_ != before;
}

}  // namespace tandem::c10d
