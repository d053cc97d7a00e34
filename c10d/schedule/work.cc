#include "tandem/c10d/schedule/work.h"

#include <algorithm>

#include "tandem/c10d/schedule/scheduler.h"
#include "tandem/core/status.h"

namespace tandem::c10d {

void Work::Release() {
  job_.buffers.Clear();
  Enter(Stage::kDone, Event());
}

void Work::Start(uint64_t number) {
  Reset();
  number_ = number;
  issued_ticks_ = 0;
  stage_ = Stage::kWaiting;
  gate_rings_ = awaits_backend_ = backend_is_done_ = false;
}

absl::StatusOr<bool> Work::Step(Backend& backend, const Stream& stream) {
  const Stage before = stage_;
  if (stage_ == Stage::kWaiting) {
    if (!PassGateBefore(stream)) return StopAtGate(before);
    Enter(Stage::kLoading, job_.buffers.Load());
  }
  if (stage_ == Stage::kLoading) {
    if (!PassGateBefore(stream)) return StopAtGate(before);
    stage_ = Stage::kRunning;
    backend.Begin(job_.operation);
  }
  if (stage_ == Stage::kRunning) {
    TANDEM_ASSIGN_OR_RETURN(const Progress progress,
                            backend.Advance(job_.operation));
    awaits_backend_ = progress < Progress::kQueued;
    if (awaits_backend_) {
      return progress == Progress::kMoved || stage_ != before;
    }
    backend_is_done_ = progress == Progress::kDone;
    Enter(Stage::kStoring, job_.buffers.Store());
    if (!stream.is_cpu()) {
      if (!gate().HasFailed()) Enter(Stage::kStoring, stream.Record());
      // The stream is recorded on them, so they can be reused in its order.
      job_.buffers.Clear();
    }
  }
  if (!PassGate()) return StopAtGate(before);
  if (!backend_is_done_) {
    TANDEM_ASSIGN_OR_RETURN(const Progress progress,
                            backend.Advance(job_.operation));
    backend_is_done_ = progress == Progress::kDone;
    awaits_backend_ = !backend_is_done_;
  }
  if (backend_is_done_) stage_ = Stage::kDone;
  return stage_ != before;
}

void Work::Describe(OperationRecord::State state, int64_t now_ticks,
                    OperationRecord& record) const {
  const Operation& operation = job_.operation;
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
  if (job_.sender != nullptr && status.ok()) {
    *job_.sender = job_.operation.transfers[0].peer;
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

void Work::OnCallbackAdded() { scheduler_->SummonHelper(); }

inline void Work::Enter(Stage stage, Event gate) {
  stage_ = stage;
  job_.ready = std::move(gate);
  gate_rings_ = false;
}

inline bool Work::PassGate() {
  if (gate().IsReady()) return !gate().HasFailed();
  if (!std::exchange(gate_rings_, true)) RingAtGate();
  return false;
}

// A backend's stream can do the waiting, and then the host goes on.
inline bool Work::PassGateBefore(const Stream& stream) {
  if (stream.is_cpu() || gate().HasFailed()) return PassGate();
  gate().WaitOn(stream);
  return true;
}

void Work::RingAtGate() {
  gate().OnReady([weak = std::weak_ptr(scheduler_)](const absl::Status&) {
    if (const auto scheduler = weak.lock()) {
      scheduler->backend_->doorbell().NotifyAll();
    }
  });
}

absl::StatusOr<bool> Work::StopAtGate(Stage before) const {
  if (gate().HasFailed()) return gate().Wait();
  return stage_ != before;
}

}  // namespace tandem::c10d
