#ifndef TANDEM_C10D_SCHEDULE_WORK_H_
#define TANDEM_C10D_SCHEDULE_WORK_H_

#include <atomic>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/flight_record.h"
#include "tandem/c10d/schedule/request.h"
#include "tandem/core/future.h"
#include "tandem/core/status.h"

namespace tandem::c10d {

class Scheduler;

// One operation, from its issue until it is final. A Work is also the shared
// state of the operation's future, so a thread that polls or waits for the
// future advances the scheduler.
//
// Step takes it through these stages. In all but kRunning it waits for one
// event, the awaited event, and an error in that event fails the group.
//
//   stage       waits for
//   kWaiting    its turn, and then for the caller's stream to reach the call
//   kPacking    the copies of its inputs into packed bytes, if it has any
//   kRunning    Backend::Advance to return kDone or kQueued
//   kFinishing  the copies of its outputs out of packed bytes, if it has any;
//               with a device backend, for that backend's stream to pass the
//               operation, and then for Backend::Advance to return kDone
//   kDone       nothing: the scheduler calls Finish
//
// With a device backend the host does not wait in the first two stages: it
// makes the backend's stream wait for the event instead, if that stream can.
//
// Until Scheduler::Submit, only the issuing thread uses a Work. From then on
// the scheduler's lock guards everything but the FutureState and is_queued().
// The scheduler reuses a Work once it is final and no future refers to it.
class Work final : public internal::ValueState<void> {
 public:
  enum class Stage { kWaiting, kPacking, kRunning, kFinishing, kDone };

  // `rank` and `ranks` are for Operation.
  Work(std::shared_ptr<Scheduler> scheduler, int rank, int ranks)
      : scheduler_(std::move(scheduler)) {
    call_.operation.rank = rank;
    call_.operation.ranks = ranks;
    call_.operation.transfers.reserve(1);  // So TryPreparePlain cannot throw.
    set_awaits_library(true);
  }

  // Returns the call for the issuer to fill in, after which the Work must be
  // either submitted or released. The call is filled in place, because building
  // and moving a PreparedCall would take as long as all the rest of the issue.
  PreparedCall& call() { return call_; }

  // Makes the future pending and enters kWaiting. See number() for `number`.
  // `stream` is the backend's stream.
  void Start(uint64_t number, const Stream& stream);

  // Enters kRunning, after Start, if the operation has already been begun on a
  // host backend.
  void MarkBegun() { stage_ = Stage::kRunning; }

  // Releases the call's buffers and its awaited event, and enters kDone. It
  // does not make the future final.
  void Release();

  // Returns how many operations of any kind this rank submitted to the group
  // before this one.
  uint64_t number() const { return number_; }

  // Returns the call's own timeout, if it has one.
  std::optional<absl::Duration> timeout() const { return call_.timeout; }

  Stage stage() const { return stage_; }
  const Operation& operation() const { return call_.operation; }

  // Returns whether the last Step stopped because the backend had not finished,
  // and not because of the awaited event.
  bool awaits_backend() const { return awaits_backend_; }

  // Returns the event that the current stage waits for. In kFinishing, it
  // marks the end of the operation's last command on a device.
  const Event& awaited_event() const { return call_.ready; }

  // Returns whether the Work has entered kFinishing, so that nothing remains to
  // be queued on any device. A direct Work skips that stage.
  bool is_queued() const { return is_queued_.load(); }

  // Goes through as many stages as it can without waiting, and returns whether
  // anything moved. It stops at kRunning if one call to Backend::Advance does
  // not complete that stage. `stream` is the backend's stream.
  absl::StatusOr<bool> Step(Backend& backend, const Stream& stream) {
    if (!is_direct_) return StepThroughStages(backend, stream);
    const bool begins = stage_ == Stage::kWaiting;
    if (begins) {
      stage_ = Stage::kRunning;
      backend.Begin(call_.operation);
    }
    TANDEM_ASSIGN_OR_RETURN(const Progress progress,
                            backend.Advance(call_.operation));
    awaits_backend_ = progress != Progress::kDone;
    if (!awaits_backend_) stage_ = Stage::kDone;
    return begins || progress == Progress::kMoved || !awaits_backend_;
  }

  // Notes when the issuing call returned, as a reading of TickClock::Now.
  void set_issued_ticks(int64_t ticks) { issued_ticks_ = ticks; }
  int64_t issued_ticks() const { return issued_ticks_; }

  // Fills in `record` for the flight record. Its times are left as ticks, for
  // TickClock::Convert.
  void Describe(OperationRecord::State state, int64_t now_ticks,
                OperationRecord& record) const;

  // Hands over the buffers, so that Finish does not release them.
  Buffers TakeBuffers() { return std::exchange(call_.buffers, {}); }

  // Reports the sender of a successful RecvFromAny, releases the buffers, and
  // makes the future final with `status`.
  void Finish(absl::Status status);

  // Poll and OrderOnDevice override FutureState, and forward to the scheduler.
  void Poll() override;
  bool OrderOnDevice(const Stream& stream) override;

  // The neighbours in the scheduler's queue. Each Work owns the next newer one.
  Ref<Work> next;
  Work* previous = nullptr;

  // The neighbours in a StageList, while the Work is in one.
  Work* next_at_stage = nullptr;
  Work* previous_at_stage = nullptr;

 private:
  // Advances the scheduler on a waiter's thread, until this Work is final or
  // `deadline` passes.
  void Drive(Deadline deadline) override;

  // Wakes the helper thread, since a future with a callback may get no waiter.
  void OnCallbackAdded() override;

  // Implements Step for a Work that is not direct.
  absl::StatusOr<bool> StepThroughStages(Backend& backend,
                                         const Stream& stream);

  // Enters `stage`, with a new event to wait for.
  void EnterStage(Stage stage, Event awaited_event);

  // Returns whether the awaited event has succeeded. If it is still pending,
  // arranges for the scheduler's sleeping threads to be woken when it is ready.
  bool PollEvent();

  // Returns whether the Work may go on to its next stage. It makes a device
  // backend's `stream` wait for the event and returns true. If the event has
  // failed, or `stream` cannot wait for it, this is PollEvent.
  bool PollEventOrOrderStream(const Stream& stream);

  // Adds a callback to the awaited event that notifies the backend's event
  // count.
  void NotifyWhenEventIsReady();

  // Returns the result of a Step that began at stage `before` and cannot get
  // past the awaited event: the event's error, or else whether the stage
  // changed.
  absl::StatusOr<bool> StopAtEvent(Stage before) const;

  const std::shared_ptr<Scheduler> scheduler_;
  PreparedCall call_;
  uint64_t number_ = 0;
  int64_t issued_ticks_ = 0;  // Zero during the issuing call.
  Stage stage_ = Stage::kDone;
  // Whether NotifyWhenEventIsReady has been called for the awaited event.
  bool event_has_callback_ = false;
  bool awaits_backend_ = false;
  // Whether the Work has a host backend, and no event or copy to wait for, so
  // that kRunning is its only stage. Most small operations are direct.
  bool is_direct_ = false;
  std::atomic<bool> is_queued_ = false;
  bool backend_is_done_ = false;  // Whether Advance has returned kDone.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SCHEDULE_WORK_H_
