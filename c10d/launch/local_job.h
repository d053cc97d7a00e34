#ifndef TANDEM_C10D_LAUNCH_LOCAL_JOB_H_
#define TANDEM_C10D_LAUNCH_LOCAL_JOB_H_

#include <poll.h>

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "tandem/c10d/launch.h"
#include "tandem/c10d/launch/console.h"
#include "tandem/c10d/launch/coordinator.h"
#include "tandem/c10d/launch/rank_environment.h"
#include "tandem/c10d/launch/rank_process.h"

namespace tandem::c10d::launcher {

// This host's part of a job. It starts the ranks, decides what each exit means,
// starts replacements, and gives the launcher's result.
//
// A process is waiting if it was started to join the running job and has not
// set its member key. Every other live process is a member. The job is
// finishing once a member on any host has exited with code 0, and is lost if no
// member is left before that.
//
// Nothing here blocks or calls the store: it is given each new JobView, and
// says what it needs in a SyncRequest. Thread-compatible.
class LocalJob {
 public:
  // `view` must be of a started job that has the node `node_id`. `options` must
  // give `heartbeat_timeout`. It and `console` must outlive this object.
  LocalJob(const LaunchOptions& options, StoreAddress store,
           const std::string& node_id, JobView view, Console& console);

  // Starts the ranks. If one cannot start, the job stops with that error.
  void Start();

  void SetView(JobView view) { view_ = std::move(view); }

  // Appends the descriptors to poll, and returns when PollRanks and Advance
  // must be called even if none is ready.
  Deadline AddToPoll(std::vector<pollfd>& watched) const;

  // Relays the ranks' output, and notes the exits of their leaders.
  void PollRanks();

  // Acts on the exits and on the view: replaces, stops and reaps ranks.
  void Advance();

  void SignalAll(int number) const;

  // Stops the ranks with the signal `number`, since the launcher was told to
  // stop. The other hosts' ranks go on.
  void Interrupt(int number, absl::Duration grace);

  bool HasEnded() const { return ranks_.empty(); }

  SyncRequest MakeRequest() const;

  // Returns whether the store has all that this node has to report.
  bool IsReported() const { return view_.answers == MakeRequest(); }

  // Returns the summary of the job's failures, which is empty if it had none.
  std::string Summary() const;

  // Returns the result of the ended job. An error carries the exit code of the
  // first rank that it names, or 128 plus the signal that interrupted the job.
  absl::Status Result() const;

 private:
  // An exit that is yet to be acted on.
  struct PendingExit {
    ExitStatus status;
    Failure failure;  // Describes it, if `status` is not OK.
    // When to act on it without the store's word on the member key.
    Deadline decide_at;
  };

  struct Rank {
    RankRole role;
    std::unique_ptr<RankProcess> process;
    std::optional<PendingExit> exit;
  };

  // A failure that was not replaced.
  struct Loss {
    std::string description;  // As the launcher's error gives it.
    ExitStatus status;
  };

  absl::Status StartRank(int local_rank, bool joins);
  void NoteExit(Rank& rank, ExitStatus status);

  // Returns the ranks that have a pending exit. Successes come first, then
  // deaths by a signal, which are the likelier cause of the others.
  std::vector<Rank*> RanksWithPendingExit();

  // Acts on the pending exits, as far as the view allows.
  void ResolveExits();

  // Acts on the pending exit of `rank`. Returns whether to replace it.
  bool ResolveExit(const Rank& rank);

  void Replace(const Rank& rank, const PendingExit& exit);
  void RecordLoss(const Rank& rank, const PendingExit& exit);
  void RecordFatalFailure(const Failure& failure);

  // Stops the ranks that should stop, and forgets those that have ended.
  void StopRanks();

  // Ends each rank whose leader has exited and whose group has no live member,
  // and sets the time of the next call.
  void PollGroups();

  // Returns the view's record, with this node's latest report applied.
  LaunchRecord CurrentRecord() const;

  // Returns text like "rank 3 (pid 71) exited with code 1".
  std::string DescribeExit(const Rank& rank, ExitStatus status,
                           bool with_host) const;

  bool HasSetKey(const Rank& rank) const {
    return view_.set_keys.contains(rank.role.member_key);
  }
  bool IsWaiting(const Rank& rank) const {
    return rank.role.joins && !HasSetKey(rank);
  }
  bool IsFinishing() const {
    return report_.finishing || view_.record.finishing;
  }
  // Returns whether the member keys were checked after the latest exit.
  bool KeysAreCurrent() const {
    return view_.answers && view_.answers->exits == exits_;
  }
  bool HasMembers() const;
  bool OtherNodesHaveMembers() const;

  const LaunchOptions& options_;
  const StoreAddress store_;
  const Node node_;
  Console& console_;
  JobView view_;
  NodeReport report_;  // Its `state` is not used: MakeRequest derives that.
  // Those that have not ended, or whose exit is pending.
  std::list<Rank> ranks_;
  int processes_started_ = 0;
  int exits_ = 0;
  Stopwatch since_last_exit_;
  int budget_;                // How many more failures may be replaced.
  std::vector<Loss> losses_;  // In the order found.
  absl::Status start_error_;
  // Whether a failure or an interrupt is stopping the ranks.
  bool stopping_ = false;
  bool job_is_lost_ = false;
  int interrupted_by_ = 0;  // The signal that ended the job, or 0.
  Deadline poll_groups_at_ = Deadline::Never();
};

}  // namespace tandem::c10d::launcher

#endif  // TANDEM_C10D_LAUNCH_LOCAL_JOB_H_
