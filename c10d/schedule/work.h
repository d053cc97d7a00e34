#ifndef TANDEM_C10D_SCHEDULE_WORK_H_
#define TANDEM_C10D_SCHEDULE_WORK_H_

#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/flight_record.h"
#include "tandem/c10d/schedule/request.h"
#include "tandem/core/future.h"

namespace tandem::c10d {

class Scheduler;

// One operation on its way from issue to its end. It is also the state of the
// operation's future, which can thus advance it.
//
// Its scheduler's lock guards all but the FutureState.
class Work final : public internal::ValueState<void> {
 public:
  enum class Stage {
    kWaiting,  // For its turn, and for the caller's stream.
    kLoading,  // Its inputs are being packed.
    kRunning,  // The backend has it.
    kStoring,  // Its outputs are being unpacked, or it is on the backend's
               // stream.
    kDone,
  };

  explicit Work(std::shared_ptr<Scheduler> scheduler)
      : scheduler_(std::move(scheduler)) {}

  // Its issuer fills in the job, and then either starts or releases it. That is
  // done in place, since building and moving a Job takes as long as all the
  // rest.
  Job& job() { return job_; }
  void Start(uint64_t number);
  void Release();

  // How many operations of any kind its group had before it.
  uint64_t number() const { return number_; }
  Stage stage() const { return stage_; }
  const Operation& operation() const { return job_.operation; }

  // Whether only the backend keeps it from moving, and no stream.
  bool awaits_backend() const { return awaits_backend_; }

  // What its stage waits for; on the backend's stream, its end there.
  const Event& gate() const { return job_.ready; }

  // Goes as far as one call to Backend::Advance takes it, and returns whether
  // it moved. `stream` is the backend's.
  absl::StatusOr<bool> Step(Backend& backend, const Stream& stream);

  void set_issued_ticks(int64_t ticks) { issued_ticks_ = ticks; }
  // The record's times are left for TickClock::Convert.
  void Describe(OperationRecord::State state, int64_t now_ticks,
                OperationRecord& record) const;

  Buffers TakeBuffers() { return std::exchange(job_.buffers, {}); }
  void Finish(absl::Status status);

  void Poll() override;
  bool OrderOnDevice(const Stream& stream) override;

  // Its neighbours among the pending work.
  Ref<Work> next;
  Work* previous = nullptr;

 private:
  void Drive(Deadline deadline) override;
  void OnCallbackAdded() override;

  void Enter(Stage stage, Event gate);
  // These return whether the gate has succeeded.
  bool PassGate();
  bool PassGateBefore(const Stream& stream);
  void RingAtGate();
  absl::StatusOr<bool> StopAtGate(Stage before) const;

  const std::shared_ptr<Scheduler> scheduler_;
  Job job_;
  uint64_t number_ = 0;
  int64_t issued_ticks_ = 0;  // Zero during the call that issues it.
  Stage stage_ = Stage::kDone;
  bool gate_rings_ = false;
  bool awaits_backend_ = false;
  bool backend_is_done_ = false;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SCHEDULE_WORK_H_
