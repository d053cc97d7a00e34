#ifndef TANDEM_C10D_JOB_JOINER_WATCHER_H_
#define TANDEM_C10D_JOB_JOINER_WATCHER_H_

#include <atomic>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "tandem/c10d/job/job_keys.h"
#include "tandem/c10d/store/store.h"
#include "tandem/core/future.h"

namespace tandem::c10d {

// Polls the store for processes that ask to join a job. It does so on a thread
// of its own, so that ProcessGroup::Grow only reads a flag, and a store that is
// slow or restarting does not hold up the job.
//
// Thread-safe.
class JoinerWatcher {
 public:
  static absl::StatusOr<std::unique_ptr<JoinerWatcher>> Start(
      std::shared_ptr<Store> store, const JobKeys& keys);

  // Stops the thread. If the store does not answer, that takes half a second.
  ~JoinerWatcher();

  // Returns whether a process was waiting at the last poll.
  bool has_joiners() const { return has_joiners_.load(); }

 private:
  JoinerWatcher() = default;

  std::atomic<bool> has_joiners_ = false;
  Promise<> stop_;
  std::thread thread_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_JOB_JOINER_WATCHER_H_
