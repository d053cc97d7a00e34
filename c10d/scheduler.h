#ifndef TANDEM_C10D_SCHEDULER_H_
#define TANDEM_C10D_SCHEDULER_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/c10d/backend.h"
#include "tandem/core/future.h"
#include "tandem/core/mutex.h"
#include "tandem/core/tensor.h"

namespace tandem::c10d {

// A collective as the caller gave it.
struct Request {
  Signature signature;             // Without its sequence number.
  const Tensor* tensor = nullptr;  // Null if it moves no data.
  bool reads = false;              // Whether it needs the tensor's values,
  bool writes = false;             // and whether it changes them.
};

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
    int rank;
    absl::Duration timeout;
    bool crowded;         // Whether ranks outnumber their cores.
    Executor* callbacks;  // Must last until Close has returned.
  };

  static absl::StatusOr<std::shared_ptr<Scheduler>> Start(
      std::unique_ptr<Backend> backend, Options options);

  Scheduler(std::unique_ptr<Backend> backend, Options options);
  ~Scheduler();

  const Backend& backend() const { return *backend_; }

  Future<> Submit(const Request& request);

  // Fails with `error`, after taking the call's turn in the order.
  Future<> Refuse(absl::Status error);

  void Abort(const absl::Status& cause);

  // Refuses new work, and waits for what is pending.
  void Drain();

  // Called once, after Drain. Returns the group's failure, if any.
  absl::Status Close();

  // See Backend::CheckPeers.
  absl::Status CheckPeers();

 private:
  class PriorityLock;
  class Work;

  Ref<Work> RecycledWork() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Each returns whether anything changed.
  bool Advance() ABSL_LOCKS_EXCLUDED(mutex_);
  bool AdvanceLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void Drive(absl::Duration patience, Deadline deadline,
             absl::FunctionRef<bool()> is_over);
  void DriveAsWaiter(const Work& work, Deadline deadline);
  bool SleepOrGiveUp(Deadline deadline, absl::FunctionRef<bool()> is_over)
      ABSL_LOCKS_EXCLUDED(mutex_);
  void FinishOldest(absl::Status status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Fail(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  bool HasPending() const { return finished_.load() != issued_.load(); }
  void RunHelper();
  bool ParkHelper() ABSL_LOCKS_EXCLUDED(mutex_);
  void SummonHelper();

  const std::unique_ptr<Backend> backend_;
  const Options options_;

  Mutex mutex_;
  Ref<Work> oldest_ ABSL_GUARDED_BY(mutex_);  // Pending work, linked in order.
  Work* newest_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool oldest_has_begun_ ABSL_GUARDED_BY(mutex_) = false;
  // Set when the oldest first sleeps, which keeps the clock off the fast path.
  std::optional<Deadline> deadline_ ABSL_GUARDED_BY(mutex_);
  Deadline next_look_ ABSL_GUARDED_BY(mutex_) = Deadline::Never();
  std::array<Ref<Work>, 16> recent_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;

  // Written under the lock. The helper looks at them without it, so that it
  // never holds up a busy rank.
  std::atomic<uint64_t> issued_ = 0;
  std::atomic<uint64_t> finished_ = 0;

  std::atomic<int> priority_callers_ = 0;
  std::atomic<int> waiters_ = 0;
  std::atomic<bool> helper_parked_ = false;
  std::atomic<bool> helper_stopping_ = false;
  std::atomic<uint32_t> helper_summoned_ = 0;  // The futex on which it sleeps.
  std::thread helper_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SCHEDULER_H_
