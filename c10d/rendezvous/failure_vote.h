#ifndef TANDEM_C10D_RENDEZVOUS_FAILURE_VOTE_H_
#define TANDEM_C10D_RENDEZVOUS_FAILURE_VOTE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/c10d/store/store.h"
#include "tandem/core/future.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// One rank's part in agreeing, through the store, why an attempt to form a
// group has failed. An attempt that succeeds writes none of its keys.
//
// A rank's own error is often only a symptom: the peer that hung up on it, or
// kept it waiting, may itself be waiting for the rank that was lost. So every
// rank that learns of a failure marks itself present, and the ranks that do not
// are the ones to blame. The first cause that is proposed stands for all.
//
// A rank that waits at a barrier is woken when that barrier is failed. A rank
// that is blocked anywhere else, as on a socket in the backend's factory, needs
// the thread of StartAnswering to mark it present.
//
// Thread-safe, except for StartAnswering.
class FailureVote {
 public:
  // The vote's keys are those of `store` that start with `prefix`.
  FailureVote(std::shared_ptr<Store> store, const std::string& prefix,
              Placement placement);
  ~FailureVote();

  // Starts the thread that calls Poll while the rank is away from barriers.
  absl::Status StartAnswering();

  // Tells that thread that the rank has reached a barrier, or has left one.
  void CountBarrierEntryOrExit() { barrier_events_.fetch_add(1); }

  // If the vote has begun, marks this rank present. Returns known_cause().
  absl::Status Poll();

  // Returns the cause if this rank has already read it, and otherwise OK.
  absl::Status known_cause() const;

  // Returns whether known_cause() is likely to be from this run of the job: it
  // was decided at most a few seconds before this rank arrived, and the
  // launcher has not restarted the job since.
  bool is_cause_recent() const;

  // Returns how long a running rank may take to mark itself present.
  absl::Duration MaxTimeToAnswer() const;

  // These return only errors of the store.
  //
  // Marks this rank present, which begins the vote.
  absl::Status MarkPresent();
  // Returns the ranks that are not present. The vote must have begun.
  absl::StatusOr<std::vector<int>> ReadAbsentRanks();
  // Proposes `cause`. Afterwards known_cause() is the one that stands.
  absl::Status Propose(const absl::Status& cause);
  // Waits up to `timeout` for a cause, and returns whether there is one.
  absl::StatusOr<bool> AwaitCause(absl::Duration timeout);

 private:
  // Returns how often the thread wakes. In a large group that is less often, so
  // that the store's load does not grow with the group.
  absl::Duration PollInterval() const;

  // Sets known_cause() from the value of the cause's key.
  void Adopt(const std::string& record);

  const std::shared_ptr<Store> store_;
  const std::string present_key_;
  const std::string cause_key_;
  const Placement placement_;
  const absl::Time arrival_time_;
  const std::string restart_count_;

  // Odd while the rank is at a barrier.
  std::atomic<uint64_t> barrier_events_ = 0;
  std::atomic<bool> is_present_ = false;
  Promise<> stop_;
  std::thread thread_;

  mutable Mutex mutex_;
  absl::Status cause_ ABSL_GUARDED_BY(mutex_);
  bool is_cause_recent_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_RENDEZVOUS_FAILURE_VOTE_H_
