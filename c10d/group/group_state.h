#ifndef TANDEM_C10D_GROUP_GROUP_STATE_H_
#define TANDEM_C10D_GROUP_GROUP_STATE_H_

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/job/joiner_watcher.h"
#include "tandem/c10d/job/membership.h"
#include "tandem/c10d/process_group.h"
#include "tandem/c10d/rendezvous/rendezvous.h"
#include "tandem/c10d/schedule/request.h"
#include "tandem/c10d/schedule/scheduler.h"
#include "tandem/c10d/schedule/staging.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// The state that all handles to one ProcessGroup share. It ties together the
// Rendezvous, which deals with the store, and the Scheduler, which owns the
// backend and runs the operations.
//
// Form creates it, Issue is the path of every operation, and Close ends it.
// When the last handle is dropped, CloseAndDelete closes it if the user has
// not. FormSubgroup is defined in subgroup.cc, and the methods that change a
// job's members in regroup.cc.
//
// A child made by fork may use only the accessors: see CheckNotInherited.
//
// Thread-safe.
class ProcessGroup::State {
 public:
  // What a group keeps from its creation. Its subgroups inherit the first two.
  struct Settings {
    BackendFactory backend;
    std::string flight_record_folder;
    std::vector<int> parent_ranks;   // See ProcessGroup::parent_ranks.
    std::optional<JobPosition> job;  // Empty in a job's first group.
  };

  // Creates a group: waits for all ranks to arrive, creates the backend, calls
  // `publish` if it is set, and passes a last barrier. Returns once the group
  // is usable on every rank. An error on any rank is passed on to the others.
  // InitOptions::publish explains why `publish` comes before the barrier.
  static absl::StatusOr<ProcessGroup> Form(
      Rendezvous::Options rendezvous_options, const Settings& settings,
      const std::function<void(ProcessGroup)>& publish);

  // Creates a group of `ranks`, which must be valid and include this rank.
  absl::StatusOr<ProcessGroup> FormSubgroup(absl::Span<const int> ranks,
                                            const SubgroupOptions& options);

  // Works like Form for a process that joins a running job. `options` have no
  // placement, since the job decides that.
  static absl::StatusOr<ProcessGroup> JoinRunningJob(
      Rendezvous::Options options, Settings settings,
      const std::function<void(ProcessGroup)>& publish);

  // Implements ProcessGroup::Regroup.
  absl::StatusOr<ProcessGroup> Regroup(const RegroupOptions& options);

  // Takes this rank to a later epoch of the job, and returns that epoch's
  // group. A group can be replaced only once.
  absl::StatusOr<ProcessGroup> ReplaceGroup(
      const EpochChange& change,
      const std::function<void(ProcessGroup)>& publish);

  // Returns whether a process has lately asked to join. The first call starts
  // the JoinerWatcher.
  absl::StatusOr<bool> HasJoiners();

  // Returns an error in a child made by fork. Every call that would reach the
  // backend, the store or a lock must check this first.
  absl::Status CheckNotInherited() const { return stamp_.Check("the group"); }

  int rank() const { return rank_; }
  int size() const { return size_; }
  Rendezvous& rendezvous() const { return *rendezvous_; }
  Scheduler& scheduler() const { return *scheduler_; }
  const Settings& settings() const { return settings_; }

  // Validates `request`, asks the backend whether it supports it, and submits
  // it to the scheduler. Returns the operation's future, which has already
  // failed if the request was refused.
  Future<> Issue(const Request& request);

  // Waits for pending work, closes the backend, and leaves the rendezvous.
  // Every call returns the same status. The process that hosts the store stops
  // waiting for the other ranks a second after `deadline`.
  absl::Status Close(Deadline deadline = Deadline::Never());

 private:
  State(std::shared_ptr<Rendezvous> rendezvous, Settings settings,
        const Backend& backend);

  // Fails unless there is a backend, and the timeouts are valid.
  static absl::Status CheckSettings(const Rendezvous::Options& options,
                                    const Settings& settings);

  // Runs the backend's factory and starts the scheduler, for a `rendezvous` at
  // which all ranks have arrived.
  static absl::StatusOr<std::shared_ptr<State>> Create(
      std::shared_ptr<Rendezvous> rendezvous, const Settings& settings);

  // The deleter that runs when the last handle is dropped. Closing may wait for
  // peers and for callbacks, one of which may be the caller, so it runs on a
  // new thread. The caller waits for that thread for at most kMaxCloseWait, and
  // not at all if it is one of the library's own threads.
  static void CloseAndDelete(State* state);

  // Implements Issue for a request that the scheduler does not run inline.
  [[gnu::noinline]] Future<> PrepareAndSubmit(const Request& request);

  // Submits `work`, which is to be captured in a graph. It blocks until the
  // operation is in the graph, so that the caller's next work follows it there,
  // and until the ranks have agreed on it, since no replay is checked. Returns
  // the error, or else an event of the capture.
  Future<> Capture(Ref<Work> work);

  // Returns a future that has failed with `error`. If the refused call is a
  // collective, it also submits `work` as an OpKind::kRefused in its place, so
  // that peers which accepted the call see a disagreement.
  Future<> Refuse(OpKind kind, const absl::Status& error, Ref<Work> work);

  // Returns this rank's place in its job.
  JobPosition job_position() const;

  void StopWatchingForJoiners();

  // How many of the user's callbacks may block at once before others must wait.
  static constexpr int kMaxCallbackThreads = 64;

  const std::shared_ptr<Rendezvous> rendezvous_;
  const Settings settings_;
  const int rank_;
  const int size_;
  const ForkStamp stamp_;
  Staging staging_;
  // Runs the callbacks and deleters that become due under the scheduler's lock.
  ThreadPool callbacks_{kMaxCallbackThreads};
  std::shared_ptr<Scheduler> scheduler_;
  // Empty until Regroup or Grow begins to replace the group, which only one
  // call may do. Then OK, or the error with which that call has ended.
  Mutex replacement_mutex_;
  std::optional<absl::Status> replacement_ ABSL_GUARDED_BY(replacement_mutex_);
  Mutex watcher_mutex_;
  std::unique_ptr<JoinerWatcher> watcher_ ABSL_GUARDED_BY(watcher_mutex_);
  std::once_flag close_once_;
  absl::Status close_status_;
};

// Calls `collective` on `numbers`, a tensor on the CPU. A device backend
// accepts no such tensor, so it gets a copy, from which the result is copied
// back.
absl::Status RunOnGroupDevice(
    const ProcessGroup& group, const Tensor& numbers,
    absl::FunctionRef<absl::Status(const Tensor&)> collective);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_GROUP_GROUP_STATE_H_
