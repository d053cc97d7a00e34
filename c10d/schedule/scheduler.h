#ifndef TANDEM_C10D_SCHEDULE_SCHEDULER_H_
#define TANDEM_C10D_SCHEDULE_SCHEDULER_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/flight_record/flight_recorder.h"
#include "tandem/c10d/flight_record/tick_clock.h"
#include "tandem/c10d/schedule/request.h"
#include "tandem/c10d/schedule/work.h"
#include "tandem/core/future.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// Runs a group's operations in order on its backend, and ends each in time.
//
// Operations are advanced by whoever is there: the call that issues one, a
// thread that waits for one, or the helper thread. Issuing and then waiting
// thus takes no wake-up, system call or heap allocation. The helper looks once
// a millisecond while the group is in use, and takes over what it finds
// neglected.
//
// The first error fails all pending work, and the group for good.
//
// Thread-safe. Futures keep it alive, so that they can advance it.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  struct Options {
    Member self;
    absl::Duration timeout;
    bool crowded;         // Whether ranks outnumber their cores.
    Executor* callbacks;  // Must last until Close has returned.
    std::string
        trace_path;  // Where a failure adds the flight record, or empty.
  };

  static absl::StatusOr<std::shared_ptr<Scheduler>> Start(
      std::unique_ptr<Backend> backend, Options options);

  Scheduler(std::unique_ptr<Backend> backend, Options options);
  ~Scheduler();

  const Backend& backend() const { return *backend_; }

  // Work to fill in and submit. It is recycled once all have let go of it.
  Ref<Work> NewWork();
  Future<> Submit(Ref<Work> work);

  void Abort(const absl::Status& cause);

  // Returns the group's failure: one that it had, one that the peers show, or
  // else `cause`.
  absl::Status EnsureFailed(const absl::Status& cause);

  uint64_t num_collectives() const {
    return collectives_.load(std::memory_order_relaxed);
  }
  FlightRecord flight_record();

  // Refuses new work, and waits for what is pending.
  void Drain();

  // Called once, after Drain. Returns the group's failure, if any.
  absl::Status Close();

  // See Backend::CheckPeers. After Close it also tells of an Abort since.
  absl::Status CheckPeers();

 private:
  friend class Work;
  class PriorityLock;

  // Pending work that starts in the order of its issue.
  struct Lane {
    Work::Stage handover;  // What one must reach before the next may start.
    Ref<Work> oldest;
    Work* newest = nullptr;
    int not_running = 0;  // How many are at another stage.
    // Of the oldest. It is set when that is first seen stalled, which keeps the
    // clock off the fast path.
    std::optional<Deadline> deadline;
  };

  // Each returns whether anything changed.
  bool Advance() ABSL_LOCKS_EXCLUDED(mutex_);
  bool AdvanceLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool AdvanceFrom(Lane& lane, Work* work)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Inspect() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void Drive(absl::Duration patience, Deadline deadline,
             absl::FunctionRef<bool()> is_over);
  void DriveAsWaiter(Deadline deadline, absl::FunctionRef<bool()> is_over);
  bool SleepOrGiveUp(Deadline deadline, absl::FunctionRef<bool()> is_over)
      ABSL_LOCKS_EXCLUDED(mutex_);
  Deadline NextLook() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeSleepers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool OrderOnDevice(const Work& work, const Stream& stream)
      ABSL_LOCKS_EXCLUDED(mutex_);

  void Finish(Lane& lane, Work& work, absl::Status status)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Fail(absl::Status cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void NoticeReportedFailure() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  FlightRecord ReadFlightRecord() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status GiveUpOn(const Work& late) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  bool HasPending() const { return settled_.load() != issued_.load(); }
  void RunHelper();
  bool ParkHelper() ABSL_LOCKS_EXCLUDED(mutex_);
  void SummonHelper();

  const std::unique_ptr<Backend> backend_;
  const Stream stream_;  // The backend's.
  const Options options_;
  const TickClock clock_;

  Mutex mutex_;
  // Collectives, and transfers. A backend's stream is one order for both, so
  // there the first lane has all.
  std::array<Lane, 2> lanes_ ABSL_GUARDED_BY(mutex_);
  std::atomic<uint64_t> collectives_ = 0;  // Written under the lock.
  Deadline suspension_ ABSL_GUARDED_BY(mutex_) = Deadline::Never();
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  // Of work that failed while the backend was putting it on its stream.
  std::vector<Buffers> stranded_ ABSL_GUARDED_BY(mutex_);
  FlightRecorder recorder_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;

  // Whoever sets the flag has the array. It is never waited for, and stays set
  // after Close.
  std::atomic_flag recycling_;
  std::array<Ref<Work>, 16> recent_;

  // Written under the lock. The helper looks at them without it, so that it
  // never holds up a busy rank.
  std::atomic<uint64_t> issued_ = 0;
  // How many of the first have all finished.
  std::atomic<uint64_t> settled_ = 0;

  std::atomic<bool> aborted_ = false;
  std::atomic<int> priority_callers_ = 0;
  std::atomic<int> waiters_ = 0;
  std::atomic<int> sleepers_ = 0;  // On the backend's event_count.
  std::atomic<bool> helper_parked_ = false;
  std::atomic<bool> helper_stopping_ = false;
  std::atomic<uint32_t> helper_summoned_ = 0;  // The futex on which it sleeps.
  std::thread helper_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SCHEDULE_SCHEDULER_H_
