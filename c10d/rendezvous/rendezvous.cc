#include "tandem/c10d/rendezvous/rendezvous.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/c10d/store/prefix_store.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"

// The keys that Rendezvous uses, under "tandem/<group name>/":
//
//   round         The announcement, "<attempt id> <world size>". It exists
//                 while rank 0 waits for the others, and is then deleted.
//   owners        The members' claims, one a line. It is set only on a store
//                 that rank 0 hosts, and tells the processes of another job
//                 whose store they have reached.
//   <id>/outcome  The result of barrier 0 of the attempt with that id, as an
//                 encoded Status.
//   <id>/left     How many ranks have left that attempt.
//   <id>/backend  The prefix of the backend's own keys.
//
// attempt.cc lists the keys of an attempt's claims and barriers.

namespace tandem::c10d {
namespace {

constexpr std::string_view kOutcomeKey = "outcome";
constexpr std::string_view kLeftKey = "left";

// After an error or a missed deadline, the limit on each remaining wait, such
// as rank 0 staying for the other ranks to learn of the error.
constexpr absl::Duration kLingerAfterError = absl::Seconds(1);

// How often a rank that waits for rank 0 checks that rank 0 is alive and that
// the store is this job's, in the cases where it can tell.
constexpr absl::Duration kPollInterval = absl::Milliseconds(200);

// How long an orderly Leave waits for a store that does not answer.
constexpr absl::Duration kStoreResponseTimeout = absl::Seconds(10);

absl::Status ClosedDuringCreation() {
  return Cancelled("the group was closed during its creation");
}

// Returns the result that marks an attempt which a newer one has replaced.
absl::Status Superseded() { return absl::AbortedError("superseded"); }

std::pair<std::string, std::string> SplitAtSpace(const std::string& text) {
  return absl::StrSplit(text, absl::MaxSplits(' ', 1));
}

// Returns the process that made `claim`, or nullopt if the claim is damaged.
std::optional<Member> ClaimantOf(const std::string& claim) {
  return Member::Parse(SplitAtSpace(claim).second);
}

std::string DescribeClaimantOf(const std::string& claim) {
  const std::optional<Member> claimant = ClaimantOf(claim);
  return claimant ? claimant->Describe() : "an unknown process";
}

// Polls `condition`, less and less often, until it holds or `deadline` passes.
// Returns whether it held. It is for conditions that no wait for a key can
// express.
bool PollUntil(Deadline deadline, absl::FunctionRef<bool()> condition) {
  const Stopwatch waited;
  while (!condition()) {
    if (deadline.Expired()) return false;
    absl::SleepFor(std::clamp(waited.Elapsed() / 4, absl::Microseconds(50),
                              absl::Milliseconds(50)));
  }
  return true;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Rendezvous>> Rendezvous::Join(Options options) {
  std::shared_ptr<Rendezvous> rendezvous(new Rendezvous(std::move(options)));
  if (rendezvous->store_ == nullptr) {
    TANDEM_ASSIGN_OR_RETURN(const StoreAddress address,
                            StoreAddressFromEnvironment());
    rendezvous->address_ = address;
    rendezvous->store_host_ = address.host;
    TANDEM_RETURN_IF_ERROR(rendezvous->ConnectToStore());
  }
  absl::Status status = rendezvous->AwaitAllRanks();
  if (status.ok()) return rendezvous;
  rendezvous->Leave(status, absl::OkStatus).IgnoreError();
  return status;
}

Rendezvous::Rendezvous(Options options)
    : placement_(options.placement),
      timeout_(options.timeout),
      creation_timeout_of_subgroups_(
          options.creation_timeout.value_or(timeout_)),
      creation_timeout_(
          options.regroup_timeout.value_or(creation_timeout_of_subgroups_)),
      deadline_(Deadline::After(creation_timeout_)),
      expected_(std::move(options.expected)),
      has_left_(std::move(options.has_left)),
      prefix_(absl::StrFormat("tandem/%s/", options.name)),
      self_(Member::ThisProcess(placement_.rank)),
      claim_(absl::StrFormat("%s %s", UniqueId(), self_.Serialize())),
      hosted_(std::move(options.hosted)),
      store_(std::move(options.store)),
      store_host_(std::move(options.store_host)) {}

absl::StatusOr<absl::Span<const Member>> Rendezvous::members() {
  const MutexLock lock(mutex_);
  if (!members_.empty()) return members_;
  if (!attempt_) return FailedPrecondition("the group is closed");
  TANDEM_ASSIGN_OR_RETURN(const std::vector<std::string> claims,
                          attempt_->ReadValues(0));
  std::vector<Member> members;
  for (const std::string& claim : claims) {
    std::optional<Member> member = ClaimantOf(claim);
    if (!member) {
      return DataLoss("the store holds a damaged record of rank %d",
                      members.size());
    }
    members.push_back(*std::move(member));
  }
  return members_ = std::move(members);
}

absl::Span<const Member> Rendezvous::known_members() {
  const MutexLock lock(mutex_);
  return members_;
}

absl::StatusOr<std::vector<std::string>> Rendezvous::Exchange(
    std::string_view value) {
  TANDEM_RETURN_IF_ERROR(PassBarrier(value));
  return attempt_->ReadValues(barriers_passed_ - 1);
}

std::shared_ptr<Store> Rendezvous::store() const {
  return std::make_shared<PrefixStore>(attempt_->Key("backend"), store_);
}

absl::StatusOr<Rendezvous::Options> Rendezvous::ForSubgroup(
    absl::Span<const int> ranks, std::string_view name) {
  const MutexLock lock(mutex_);
  if (!attempt_) return FailedPrecondition("the group is closed");
  Options options = {
      .placement = {static_cast<int>(std::ranges::find(ranks, rank()) -
                                     ranks.begin()),
                    static_cast<int>(ranks.size())},
      .timeout = timeout_,
      .store = store_,
      .name = absl::StrFormat("%s/%s", attempt_id_, name),
      .creation_timeout = creation_timeout_of_subgroups_,
      .store_host = store_host_,
      .hosted = hosted_ ? hosted_->Share() : nullptr};
  for (size_t i = 0; i < ranks.size() && !members_.empty(); ++i) {
    options.expected.emplace_back(members_[ranks[i]]).rank =
        static_cast<int>(i);
  }
  return options;
}

absl::StatusOr<std::shared_ptr<Store>> Rendezvous::PrefixStoreFor(
    std::string_view purpose) {
  const MutexLock lock(mutex_);
  if (!attempt_) return FailedPrecondition("the group is closed");
  return std::make_shared<PrefixStore>(attempt_->Key(purpose), store_);
}

absl::Status Rendezvous::CheckStore(absl::Duration timeout) {
  const MutexLock lock(leave_mutex_);
  if (!attempt_) return FailedPrecondition("the group is closed");
  TANDEM_RETURN_IF_ERROR(store_->Wait({}, timeout));
  TANDEM_ASSIGN_OR_RETURN(const bool is_known, attempt_->HasClaim());
  if (is_known) return absl::OkStatus();
  return Unavailable("the store has lost the group's keys, as by a restart");
}

absl::Status Rendezvous::PassFinalBarrier() {
  const MutexLock lock(leave_mutex_);
  if (!attempt_) return ClosedDuringCreation();
  TANDEM_RETURN_IF_ERROR(PassBarrier(""));
  complete_ = true;
  return absl::OkStatus();
}

absl::Status Rendezvous::PassBarrier(std::string_view value) {
  TANDEM_RETURN_IF_ERROR(attempt_->Arrive(barriers_passed_, value));
  const auto check_members = [&] {
    // Only rank 0 reads the members for this check. It fails the barrier for
    // all if it sees a death.
    if (rank() == 0) members().IgnoreError();
    return CheckAlive(known_members());
  };
  TANDEM_ASSIGN_OR_RETURN(
      const std::string result,
      attempt_->Await(barriers_passed_, deadline_, check_members));
  TANDEM_RETURN_IF_ERROR(DecodeStatus(result));
  ++barriers_passed_;
  return absl::OkStatus();
}

absl::Status Rendezvous::Leave(absl::Status cause,
                               absl::FunctionRef<absl::Status()> check_peers) {
  const MutexLock lock(leave_mutex_);
  if (cause.ok() && !complete_) cause = ClosedDuringCreation();
  // A store that is gone needs no cleaning up, and one that hangs must not hold
  // this rank for its whole timeout. A wait for no keys serves as a ping.
  const bool store_answers =
      attempt_ &&
      store_->Wait({}, cause.ok() ? kStoreResponseTimeout : kLingerAfterError)
          .ok();
  if (store_answers) LeaveAttempt(cause);
  absl::Status status = store_answers && hosted_
                            ? AwaitOthersLeaving(cause, check_peers)
                            : absl::OkStatus();
  const MutexLock inner_lock(mutex_);
  attempt_.reset();
  store_.reset();
  hosted_.reset();
  return status;
}

void Rendezvous::LeaveAttempt(const absl::Status& cause) {
  if (complete_) {
    attempt_->DeleteClaim();
  } else {
    // Fail the next barrier too, since this rank may have failed just as the
    // current one succeeded for the others.
    for (const int barrier : {barriers_passed_, barriers_passed_ + 1}) {
      attempt_->FailBarrier(barrier, Annotate(cause, self_.Describe()))
          .IgnoreError();
    }
  }
  if (store_->Add(attempt_->Key(kLeftKey), 1).value_or(0) != size() ||
      !complete_) {
    return;
  }
  // This is the last rank to leave a group that was fully created.
  attempt_->DeleteBarriers(barriers_passed_);
  if (RankZeroHosts()) store_->Delete(OwnersKey()).IgnoreError();
  store_->Delete(attempt_->Key(kLeftKey)).IgnoreError();
  // Last, since the store's host may stop serving once this key is gone.
  store_->Delete(attempt_->Key(kOutcomeKey)).IgnoreError();
}

absl::Status Rendezvous::AwaitOthersLeaving(
    const absl::Status& cause, absl::FunctionRef<absl::Status()> check_peers) {
  const auto is_deleted = [&](const std::string& key) {
    return !store_->Check({key}).value_or(false);
  };
  const std::string outcome = attempt_->Key(kOutcomeKey);
  // The outcome key is deleted when a group's last rank leaves. After a failure
  // some rank may never leave, so the process's other groups are not made to
  // wait for this group's key.
  std::optional<std::vector<std::string>> keys = hosted_->MarkClosing(
      cause.ok() ? std::optional(outcome) : std::nullopt, is_deleted);
  // With no list of keys, another group of this process keeps the store open.
  if (!keys) return absl::OkStatus();
  if (!cause.ok() && complete_) keys->push_back(outcome);

  const auto all_are_gone = [&] {
    // After a failed creation no key is deleted, so count the ranks instead.
    if (!complete_) {
      return store_->Add(attempt_->Key(kLeftKey), 0).value_or(0) >=
             attempt_->CountArrivals(0).value_or(0);
    }
    std::erase_if(*keys, is_deleted);
    return keys->empty() || (cause.ok() && !check_peers().ok());
  };
  if (PollUntil(Deadline::After(cause.ok() ? timeout_ : kLingerAfterError),
                all_are_gone)) {
    return absl::OkStatus();
  }
  return DeadlineExceeded("closed the store before all ranks had left it");
}

absl::Status Rendezvous::CheckAlive(absl::Span<const Member> members) const {
  for (const Member& member : members) {
    if (self_.SeesDead(member) || (has_left_ && has_left_(member.rank))) {
      return member.Died();
    }
  }
  return absl::OkStatus();
}

absl::Status Rendezvous::ConnectToStore() {
  if (RankZeroHosts() && rank() == 0) {
    TANDEM_ASSIGN_OR_RETURN(hosted_, HostedStore::Open(*address_, deadline_));
  }
  // The store's host connects directly: NAT may not forward a host's packets
  // back to itself.
  auto store = TcpStore::Connect(
      hosted_ ? hosted_->host() : address_->host, address_->port,
      {.timeout = std::max(timeout_, creation_timeout_),
       .connect_timeout =
           absl::Ceil(deadline_.Remaining(), absl::Milliseconds(100))});
  if (absl::IsDeadlineExceeded(store.status()) && RankZeroHosts()) {
    return Blame(Annotate(store.status(), "rank 0 did not arrive"), {0});
  }
  TANDEM_ASSIGN_OR_RETURN(store_, std::move(store));
  return absl::OkStatus();
}

absl::Status Rendezvous::AwaitAllRanks() {
  absl::StatusOr<std::string> outcome =
      rank() == 0 ? RunAttemptAsRankZero() : JoinAnnouncedAttempt();
  // If a newer attempt has replaced this one, join that. A replaced rank 0 does
  // so too, which exposes that two processes claim rank 0.
  while (outcome.ok() && *outcome == EncodeStatus(Superseded())) {
    outcome = JoinAnnouncedAttempt();
  }
  TANDEM_RETURN_IF_ERROR(outcome.status());
  TANDEM_RETURN_IF_ERROR(DecodeStatus(*outcome));
  barriers_passed_ = 1;
  if (conflict_.ok()) return absl::OkStatus();
  // The group formed before this process could report its conflict. That group
  // is sound, so forget the attempt, or Leave would fail its barriers.
  attempt_.reset();
  return Annotate(conflict_, "the group formed without this process");
}

absl::StatusOr<std::string> Rendezvous::RunAttemptAsRankZero() {
  const std::string id = UniqueId();
  TANDEM_RETURN_IF_ERROR(EnterAttempt(id, placement_.size));
  const std::string announcement =
      absl::StrFormat("%s %d", id, placement_.size);
  // Swap in the announcement, and learn which older one it replaced, if any.
  std::string replaced;
  while (true) {
    TANDEM_ASSIGN_OR_RETURN(
        std::string current,
        store_->CompareSet(AnnouncementKey(), replaced, announcement));
    if (current == announcement) break;
    // CompareSet returns the expected value if the key has been deleted since.
    replaced = current == replaced ? "" : std::move(current);
  }
  // Send the ranks that wait in the replaced attempt on to this one.
  if (!replaced.empty()) {
    RendezvousAttempt stale = AttemptWithId(SplitAtSpace(replaced).first);
    TANDEM_RETURN_IF_ERROR(stale.FailBarrier(0, Superseded()).status());
    TANDEM_RETURN_IF_ERROR(
        store_
            ->CompareSet(stale.Key(kOutcomeKey), "", EncodeStatus(Superseded()))
            .status());
  }

  const auto check_arrivals = [&] {
    for (const auto& [rank, claim] :
         attempt_->ReadArrivals(0).value_or(ValuesByRank())) {
      TANDEM_RETURN_IF_ERROR(CheckAlive({ClaimantOf(claim).value_or(self_)}));
    }
    return CheckAlive(expected_);
  };
  TANDEM_ASSIGN_OR_RETURN(std::string result,
                          attempt_->Await(0, deadline_, check_arrivals));
  if (result == EncodeStatus(Superseded())) return result;
  const absl::Status error = DecodeStatus(result);
  if (error.ok() && RankZeroHosts()) {
    TANDEM_ASSIGN_OR_RETURN(const auto claims, attempt_->ReadValues(0));
    TANDEM_RETURN_IF_ERROR(
        store_->Set(OwnersKey(), absl::StrJoin(claims, "\n")));
  } else if (!error.ok() && !absl::IsDeadlineExceeded(error)) {
    // Keep the announcement up briefly, so that ranks which are still on their
    // way learn of the error and need not time out.
    PollUntil(Deadline::After(kLingerAfterError), [&] {
      return attempt_->CountArrivals(0).value_or(placement_.size) >=
             placement_.size;
    });
  }
  // Delete the announcement before the outcome lets any rank go on, or that
  // rank might join this attempt again when it creates its next group.
  TANDEM_RETURN_IF_ERROR(store_->Delete(AnnouncementKey()).status());
  return store_->CompareSet(attempt_->Key(kOutcomeKey), "", result);
}

absl::StatusOr<std::string> Rendezvous::JoinAnnouncedAttempt() {
  TANDEM_ASSIGN_OR_RETURN(const std::string announcement, AwaitAnnouncement());
  const auto [id, size_text] = SplitAtSpace(announcement);
  int announced_size = 0;
  if (!absl::SimpleAtoi(size_text, &announced_size)) {
    return DataLoss("the store holds a damaged announcement");
  }
  TANDEM_RETURN_IF_ERROR(EnterAttempt(id, announced_size));

  absl::StatusOr<std::string> outcome = AwaitOutcome();
  if (!absl::IsDeadlineExceeded(outcome.status())) return outcome;
  // The deadline has passed, so Await fails the barrier at once, naming the
  // missing ranks, and rank 0 passes that on. If the barrier has succeeded
  // instead, only rank 0's outcome is missing.
  TANDEM_ASSIGN_OR_RETURN(std::string result,
                          attempt_->Await(0, deadline_, absl::OkStatus));
  if (!DecodeStatus(result).ok()) return result;
  outcome = store_->Get(attempt_->Key(kOutcomeKey), kLingerAfterError);
  if (outcome.ok()) return outcome;
  return Blame(Annotate(outcome.status(), "rank 0 did not answer"), {0});
}

absl::StatusOr<std::string> Rendezvous::AwaitOutcome() {
  while (true) {
    // Check before reading, since rank 0 may write the outcome and then exit.
    const absl::Status rank_zero_status =
        CheckAlive(absl::MakeSpan(expected_).subspan(0, 1));
    absl::StatusOr<std::string> outcome = store_->Get(
        attempt_->Key(kOutcomeKey),
        std::min(expected_.empty() ? MaxWaitForKey(placement_) : kPollInterval,
                 deadline_.Remaining()));
    if (!absl::IsDeadlineExceeded(outcome.status()) || deadline_.Expired()) {
      return outcome;
    }
    TANDEM_RETURN_IF_ERROR(rank_zero_status);
  }
}

absl::StatusOr<std::string> Rendezvous::AwaitAnnouncement() {
  // A rank 0 that hosts the store announces as soon as the store is up, so any
  // wait suggests that the store is another job's, and is worth polling for.
  const absl::Duration interval = RankZeroHosts() || !expected_.empty()
                                      ? kPollInterval
                                      : MaxWaitForKey(placement_);
  while (true) {
    absl::StatusOr<std::string> announcement = store_->Get(
        AnnouncementKey(), std::min(interval, deadline_.Remaining()));
    if (announcement.ok()) return announcement;
    const bool timed_out = absl::IsDeadlineExceeded(announcement.status());
    if (timed_out && deadline_.Expired()) {
      return Blame(DeadlineExceeded("rank 0 did not arrive within %s",
                                    absl::FormatDuration(creation_timeout_)),
                   {0});
    }
    if (timed_out) {
      TANDEM_RETURN_IF_ERROR(CheckOwners());
      TANDEM_RETURN_IF_ERROR(
          CheckAlive(absl::MakeSpan(expected_).subspan(0, 1)));
    } else if (absl::IsUnavailable(announcement.status()) && RankZeroHosts() &&
               !deadline_.Expired()) {
      // This rank had reached the store of the job's previous group, which has
      // since closed. Connect to the one that rank 0 starts next.
      TANDEM_RETURN_IF_ERROR(ConnectToStore());
    } else {
      return announcement;
    }
  }
}

absl::Status Rendezvous::CheckOwners() const {
  if (!RankZeroHosts()) return absl::OkStatus();
  const std::vector<std::string> claims = absl::StrSplit(
      store_->Get(OwnersKey(), absl::ZeroDuration()).value_or(""), '\n',
      absl::SkipEmpty());
  const auto is_self = [&](const std::string& claim) {
    return self_.IsSameProcessAs(ClaimantOf(claim).value_or(Member()));
  };
  if (claims.empty() || std::ranges::any_of(claims, is_self)) {
    return absl::OkStatus();
  }
  return FailedPrecondition(
      "the store at %s belongs to another job, whose group is complete; its "
      "host is %s",
      HostPort(address_->host, address_->port), DescribeClaimantOf(claims[0]));
}

absl::Status Rendezvous::EnterAttempt(const std::string& id,
                                      int announced_size) {
  attempt_id_ = id;
  attempt_ = AttemptWithId(id);
  TANDEM_ASSIGN_OR_RETURN(const std::string first_claim,
                          attempt_->ClaimRank(claim_));
  conflict_ = absl::OkStatus();
  if (announced_size != placement_.size) {
    conflict_ = FailedPrecondition(
        "ranks disagree on the world size: %d on rank 0; %d on %s",
        announced_size, placement_.size, self_.Describe());
  } else if (first_claim != claim_) {
    conflict_ =
        FailedPrecondition("two processes claim rank %d: %s and %s", rank(),
                           DescribeClaimantOf(first_claim), self_.Describe());
  }
  // Fail the barrier before arriving, or this arrival might make it succeed.
  if (!conflict_.ok()) {
    conflict_ = Blame(conflict_, {rank()});
    TANDEM_RETURN_IF_ERROR(attempt_->FailBarrier(0, conflict_).status());
  }
  return attempt_->Arrive(0, claim_);
}

RendezvousAttempt Rendezvous::AttemptWithId(std::string_view id) const {
  return {store_, absl::StrFormat("%s%s/", prefix_, id), placement_};
}

}  // namespace tandem::c10d
