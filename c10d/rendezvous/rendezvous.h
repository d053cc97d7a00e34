#ifndef TANDEM_C10D_RENDEZVOUS_RENDEZVOUS_H_
#define TANDEM_C10D_RENDEZVOUS_RENDEZVOUS_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/c10d/rendezvous/attempt.h"
#include "tandem/c10d/rendezvous/claim.h"
#include "tandem/c10d/rendezvous/failure_vote.h"
#include "tandem/c10d/rendezvous/hosted_store.h"
#include "tandem/c10d/rendezvous/liveness_sockets.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// One rank's use of the store over a group's life: finding the other ranks,
// exchanging values while the backend is created, and leaving at the end.
//
// The ranks meet in a RendezvousAttempt, and pass its barriers in order:
//
//   Join              barrier 0: all have arrived, and no two claim one rank
//   Exchange          one more barrier for each call
//   PassFinalBarrier  the group is usable on every rank
//   Leave             no barrier; if the group was created, the last rank to
//                     leave deletes the keys
//
// Join goes as follows. Rank 0 starts an attempt with a fresh id, and announces
// the id under the group's name. Every other rank joins whichever attempt is
// announced. Each rank, rank 0 too, brings its Claim to barrier 0. When the
// barrier has a result, rank 0 deletes the announcement and copies the result
// to the attempt's outcome key.
//
// The other ranks accept success only from that outcome, never from barrier 0
// itself, so Join succeeds only if rank 0 was alive after all had arrived. An
// attempt that a killed job left in the store thus admits no one. The next rank
// 0 marks it as superseded, which sends its ranks on to the new attempt.
//
// A rank that fails or gives up during creation fails the barrier at which the
// others wait, so that they need not wait for their deadline. A rank that dies
// cannot, so the ranks that wait check for deaths: see CheckAlive. Every rank
// then passes its error to Diagnose, in which they agree on the real cause.
//
// If a rank dies before barrier 0 and the store outlives rank 0, the
// announcement stays up, with no outcome. A rank that starts just afterwards
// finds the cause there, and for a later job it is like any other attempt that
// a killed job has left.
//
// Thread-safe once Join has returned, except for Exchange and store(), which
// only the thread that creates the group may call.
class Rendezvous final : public BackendContext {
 public:
  // The first five fields mean the same as in InitOptions.
  struct Options {
    Placement placement;
    absl::Duration timeout;
    std::shared_ptr<Store> store;
    std::string name;
    std::optional<absl::Duration> creation_timeout;

    // A subgroup inherits the next five fields from its parent: see
    // ForSubgroup. This one is the result of BackendContext::store_host().
    std::optional<std::string> store_host;
    // Keeps the store's server running, if this process hosts it.
    std::unique_ptr<HostedStore> hosted;
    // The members that should arrive, by rank, or empty if they are not known.
    // With them, a death is noticed without waiting for the deadline.
    std::vector<Member> expected;
    // This process, as the parent's members know it.
    std::optional<Member> self;
    // The rank that hosts the store, if one does.
    std::optional<int> store_rank;

    // Subgroups inherit none of the remaining fields. This one, unless it is
    // empty, is a key to set before the final barrier: see kMemberKeyVariable.
    std::string member_key;
    // For a later epoch of a job: replaces `creation_timeout` for this group
    // alone, and limits the part of it in which the ranks arrive.
    std::optional<absl::Duration> regroup_timeout;
    std::optional<absl::Duration> arrival_timeout;
    // Returns whether the parent group knows a rank of the new one is lost.
    std::function<bool(int rank)> has_left;
  };

  // Connects to the store unless `options` give one, and blocks until all ranks
  // have arrived. After a success, the caller must eventually call Leave.
  static absl::StatusOr<std::shared_ptr<Rendezvous>> Join(Options options);

  // These implement BackendContext.
  int rank() const override { return placement_.rank; }
  int size() const override { return placement_.size; }
  absl::StatusOr<absl::Span<const Member>> members() override;
  Deadline deadline() const override { return deadline_; }
  absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view value) override;
  std::shared_ptr<Store> store() const override;
  std::optional<std::string> store_host() const override { return store_host_; }

  // Returns Options::timeout, the time limit for the group's operations.
  absl::Duration timeout() const override { return timeout_; }

  // Returns the attempt's id, which is unique and the same on every rank.
  const std::string& id() const { return attempt_id_; }

  // Returns Options::name.
  const std::string& name() const { return name_; }

  const std::string& member_key() const { return member_key_; }

  const Member& self() const { return self_; }

  // Returns the members if members() has already read them, and otherwise an
  // empty list. They are read only on demand, because reading all of them on
  // every rank costs the store the square of their number.
  absl::Span<const Member> known_members();

  // Returns the options with which to Join a subgroup of `ranks`, which must
  // include this rank. No other subgroup of this group may be in creation with
  // the same `name`. A rank of -1 stands for a process from outside this group.
  absl::StatusOr<Options> ForSubgroup(absl::Span<const int> ranks,
                                      std::string_view name);

  // Returns the store with no prefix, or an error once this rank has left.
  absl::StatusOr<std::shared_ptr<Store>> whole_store();

  // Implements ProcessGroup::store.
  absl::StatusOr<std::shared_ptr<Store>> ProgramStore();

  // Tells the launchers that the job has gone on without the ranks that are not
  // in `survivors`: see kMemberIsOut. members() must have succeeded.
  void MarkLeftOut(absl::Span<const int> survivors);

  // Records that a later group of the job has formed with this process. That
  // group deletes this one's keys and keeps a hosted store running, so Leave
  // need not use the store.
  void MarkReplaced();

  // Fails unless the store answers within `timeout` and still has this rank's
  // claim, which a restarted store would not.
  absl::Status CheckStore(absl::Duration timeout);

  // Ends the group's creation. Blocks until every rank has called it.
  absl::Status PassFinalBarrier();

  // Returns the cause of a failed creation, given the `error` that this rank
  // met, which may be only a symptom of a lost rank. It takes part in the
  // FailureVote, and so may block for a second. Call it before Leave, on the
  // thread that creates the group.
  absl::Status Diagnose(const absl::Status& error);

  // Returns `error`, which is from the store. If it means that the store is
  // gone or silent and another rank hosts it, the result blames that rank.
  absl::Status BlameStoreHost(const absl::Status& error);

  // Ends this rank's use of the store. Only the first call has any effect.
  // `cause` is the error that ends it, or OK for an orderly end. Ranks that are
  // still creating the group fail with that cause.
  //
  // The last rank to leave a completed group deletes its keys. If this process
  // hosts the store and has no other open group, Leave then waits for the other
  // ranks to leave: after an error only briefly, and otherwise until
  // a second after `check_peers` fails or the timeout passes. Running out of
  // time is the only error that it returns.
  absl::Status Leave(absl::Status cause,
                     absl::FunctionRef<absl::Status()> check_peers);

 private:
  static constexpr std::string_view kOutcomeKey = "outcome";

  // After an error or a missed deadline, the limit on each remaining wait, such
  // as rank 0 staying for the other ranks to learn of the error.
  static constexpr absl::Duration kLingerAfterError = absl::Seconds(1);

  // Polls `condition`, less and less often, until it holds or `deadline`
  // passes. Returns whether it held. It is for conditions that no wait for a
  // key can express.
  static bool PollUntil(Deadline deadline, absl::FunctionRef<bool()> condition);

  explicit Rendezvous(Options options);

  // Does the work of Join once there is a store: takes this rank through
  // barrier 0, in as many attempts as it takes.
  absl::Status AwaitAllRanks();

  // Connects to the store at `address_`, after starting its server if this rank
  // is to host it.
  absl::Status ConnectToStore();

  // Starts and announces a new attempt, waits at barrier 0, and publishes the
  // outcome. Returns the outcome as an encoded Status.
  absl::StatusOr<std::string> RunAttemptAsRankZero();

  // Enters the attempt that rank 0 announces, and returns its outcome as an
  // encoded Status.
  absl::StatusOr<std::string> JoinAnnouncedAttempt();

  // Blocks until rank 0 has announced an attempt, and returns the announcement.
  absl::StatusOr<std::string> AwaitAnnouncement();

  absl::Status RankZeroDidNotArrive() const;

  // Makes attempt `id` the current one.
  void BeginAttempt(const std::string& id);

  // Connects the LivenessSockets to rank 0, and finds out which machine this
  // rank is on.
  absl::Status ConnectToRankZero();

  // Gives `self_` a kernel id of its own if another machine has the same ids.
  // It is for a rank that is not on the host of `rank_zero`.
  absl::Status TellClonesApart(const std::optional<Member>& rank_zero);

  // Claims this rank in the current attempt, and arrives at barrier 0 without
  // waiting. If another process has claimed the rank, or `announced_size` is
  // not this rank's world size, it sets `conflict_` and fails the barrier.
  // `endpoint` is for the Claim.
  absl::Status EnterAttempt(int announced_size, const std::string& endpoint);

  // Forgets the current attempt, and closes what watches it.
  void EndAttempt();

  // Fails if the store's host has already formed a group of this name without
  // this process, which means that the store belongs to another job.
  absl::Status CheckOwners() const;

  // Arrives at the next barrier with `value`, and blocks until it has a result.
  absl::Status PassBarrier(std::optional<std::string_view> value);

  // Returns Unavailable if a rank is known to have ended: from the parent
  // group, from the LivenessSockets, or from its pid.
  absl::Status CheckAlive();

  // Takes part in the FailureVote until it has a cause. `report` is this rank's
  // own error. Returns only errors of the store.
  absl::Status VoteOnCause(const absl::Status& report);

  // Fails the barriers at which other ranks may wait with `report`. Returns the
  // error that stands, which may be another rank's.
  absl::Status FailBarriers(const absl::Status& report);

  // Returns all members if that needs no request, and otherwise none.
  absl::Span<const Member> KnownOrExpectedMembers();

  // Returns the process that has `rank`, if that can be found out.
  std::optional<Member> FindMember(int rank);

  // Returns Member::Describe for `rank`, or failing that just its number.
  std::string DescribeRank(int rank);

  // Blocks until rank 0 has written the current attempt's outcome, and returns
  // it. Fails if a rank is lost meanwhile.
  absl::StatusOr<std::string> AwaitOutcome();

  // Counts this rank as having left, and deletes the keys that are no longer
  // needed. If creation is not complete, it fails the barriers with `cause`.
  void LeaveAttempt(const absl::Status& cause);

  // The wait at the end of Leave, in the process that hosts the store.
  absl::Status AwaitOthersLeaving(
      const absl::Status& cause, absl::FunctionRef<absl::Status()> check_peers);

  RendezvousAttempt AttemptWithId(std::string_view id) const;
  std::string AnnouncementKey() const { return prefix_ + "round"; }
  std::string OwnersKey() const { return prefix_ + "owners"; }

  // Returns whether the store's server runs in the process of this group's rank
  // 0. That is false if the options gave a store, or if the launcher hosts it.
  bool RankZeroHosts() const {
    return address_ && !address_->hosted_by_launcher;
  }

  const Placement placement_;
  const absl::Duration timeout_;
  const absl::Duration creation_timeout_of_subgroups_;
  const absl::Duration creation_timeout_;
  const absl::Duration arrival_timeout_;
  const Deadline creation_deadline_;
  // For the ranks' arrival until barrier 0, and then `creation_deadline_`.
  Deadline deadline_;
  const std::vector<Member> expected_;
  const std::function<bool(int rank)> has_left_;
  const std::string name_;
  const std::string member_key_;
  const std::string prefix_;  // Of all the group's keys.
  const bool is_subgroup_;
  const std::string claim_id_;
  Member self_;  // Constant once Join has returned.

  // Keeps Leave from overlapping PassFinalBarrier or CheckStore. Another thread
  // may close a group that has been published while its creation is still in
  // PassFinalBarrier.
  Mutex leave_mutex_;
  bool complete_ = false;       // Whether PassFinalBarrier has succeeded.
  bool store_is_lost_ = false;  // Whether Diagnose has found it gone or silent.
  bool is_replaced_ = false;    // See MarkReplaced.

  // These two exist from the start of an attempt until creation ends.
  std::optional<LivenessSockets> liveness_;
  std::optional<FailureVote> vote_;

  // Once Join has returned, only Leave and MarkReplaced change the three
  // members after this mutex. They hold both locks to do so, so either is
  // enough to read them.
  Mutex mutex_ ABSL_ACQUIRED_AFTER(leave_mutex_);
  std::unique_ptr<HostedStore> hosted_;       // Null unless this process hosts.
  std::shared_ptr<Store> store_;              // Null once this rank has left.
  std::optional<RendezvousAttempt> attempt_;  // Empty once this rank has left.

  std::optional<StoreAddress> address_;  // Empty if the options gave a store.
  std::optional<std::string> store_host_;
  std::optional<int> store_rank_;  // See Options.
  std::string attempt_id_;
  std::string host_key_;  // The key that TellClonesApart has used, if any.
  // Why this process does not belong in the current attempt, or OK if it does.
  absl::Status conflict_;
  // What this process has too little of to create a group, or OK. It still
  // joins the attempt, in order to tell the other ranks.
  absl::Status shortage_;
  int barriers_passed_ = 0;  // Also the number of the next barrier.
  std::vector<Member> members_ ABSL_GUARDED_BY(mutex_);           // Set once.
  std::vector<std::string> member_keys_ ABSL_GUARDED_BY(mutex_);  // With those.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_RENDEZVOUS_RENDEZVOUS_H_
