#ifndef TANDEM_C10D_LAUNCH_LOCAL_JOB_H_
#define TANDEM_C10D_LAUNCH_LOCAL_JOB_H_

#include <poll.h>

#include <list>
#include <memory>
#include <optional>
#include <string>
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
// set its member key. It is left out if the job has changed that key to
// kMemberIsOut. Every other live process is a member. The job is finishing
// once a member on any host has exited with code 0, and is lost if no member is
// left before that.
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

  void SetView(JobView view);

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
    // When to act on it without a new reading of the member key, unless the
    // rank is to be replaced.
    Deadline decide_at;
    bool announced = false;  // Whether AnnounceWaitForStore has printed it.
  };

  struct Rank {
    RankRole role;
    std::unique_ptr<RankProcess> process;
    std::optional<PendingExit> exit;
    bool was_admitted = false;     // Whether its member key was ever seen set.
    bool killed_left_out = false;  // Whether KillLeftOutRanks has killed it.
  };

  // A failed rank whose replacement has been charged to the budget.
  struct Replacement {
    const Rank* failed;
    PendingExit exit;
    int number;  // How much of the budget is used, with this replacement.
  };

  // A failure that was not replaced.
  struct Loss {
    std::string description;  // As the launcher's error gives it.
    ExitStatus status;
    bool is_excusable;  // By LaunchOptions::max_killed.
  };

  absl::Status StartRank(int local_rank, bool joins);
  void NoteExit(Rank& rank, ExitStatus status);

  // Returns the ranks that have a pending exit. Successes come first, then
  // deaths by a signal, which are the likelier cause of the others.
  std::vector<Rank*> RanksWithPendingExit();

  // Kills the processes that the job has left out, since one that hangs or is
  // suspended would never exit. Their exits are then resolved like any other.
  void KillLeftOutRanks();

  // Acts on the pending exits that need no answer from the store. Returns the
  // replacements to start.
  std::vector<Replacement> ResolveExits();

  // Returns whether the pending exit of `rank` must wait for the store.
  bool ExitAwaitsStore(const Rank& rank) const;

  // Prints, once, a failure whose replacement the store is holding up. An
  // outage may last for minutes, and the user should not wait for the cause.
  void AnnounceWaitForStore(PendingExit& exit);

  // Acts on `exit`, which is that of `rank`. Returns whether to replace it.
  bool ResolveExit(const Rank& rank, const PendingExit& exit);

  // Returns whether the job and the budget allow a replacement for `rank`.
  bool MayReplace(const Rank& rank) const;

  // Returns how much of the budget is used if `rank` is replaced too.
  int BudgetUsedWith(const Rank& rank) const;
  void ChargeBudget(const Rank& rank);

  // Returns an error that names the store if a replacement cannot work: the
  // store has lost the job, or is silent while this host has no live member.
  absl::Status CheckStore() const;

  // Fails this launcher, or the whole job, if nobody can admit the processes
  // that are waiting or `about_to_start`.
  void FailIfNobodyCanAdmit(bool about_to_start);

  void Replace(const Replacement& replacement);
  void RecordFirstFailure(const Failure& failure);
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
    return view_.member_keys.contains(rank.role.member_key);
  }
  bool IsLeftOut(const Rank& rank) const;
  bool IsMember(const Rank& rank) const {
    return !IsWaiting(rank) && !IsLeftOut(rank);
  }
  // Returns whether `rank` is a waiting process of a late launcher. The job
  // does not depend on it, so its failure is only this launcher's.
  bool IsSpare(const Rank& rank) const { return node_.late && IsWaiting(rank); }
  bool IsWaiting(const Rank& rank) const {
    return rank.role.joins && !HasSetKey(rank);
  }
  bool IsFinishing() const {
    return report_.finishing || view_.record.finishing;
  }
  // Returns whether the member keys were read after the latest exit.
  bool KeysAreCurrent() const {
    return view_.answers && view_.answers->exits == exits_;
  }
  bool StoreIsSilent() const {
    return store_silence_ >= *options_.heartbeat_timeout;
  }
  bool HasLiveMembers() const;
  // Also counts a member whose exit is pending.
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
  // The time since the last view, without any for which this process was
  // suspended.
  absl::Duration store_silence_;
  Stopwatch since_advance_;
  // Whether any member key has been seen set. Replacements then join the job,
  // whatever becomes of the keys, since an ordinary rank would start it afresh.
  bool group_has_formed_;
  // The budget used is the most restarts of any one rank before the first
  // group, plus the replacements after it. One failure before the first group
  // fails every rank that has arrived, and should cost only one replacement.
  std::vector<int> early_restarts_;  // By local rank.
  int joiners_started_ = 0;
  std::vector<Loss> losses_;  // In the order found.
  absl::Status start_error_;
  absl::Status admission_error_;  // Why the launcher gave up on replacements.
  // Whether this launcher has failed in a way that stops only its waiting
  // processes.
  bool stopping_waiting_ = false;
  // Whether a failure or an interrupt is stopping the ranks.
  bool stopping_ = false;
  int interrupted_by_ = 0;  // The signal that ended the job, or 0.
  Deadline poll_groups_at_ = Deadline::Never();
};

}  // namespace tandem::c10d::launcher

#endif  // TANDEM_C10D_LAUNCH_LOCAL_JOB_H_
