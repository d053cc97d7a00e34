#include "tandem/c10d/rendezvous/rendezvous.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/c10d/store/prefix_store.h"
#include "tandem/core/os/back_off.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"

// The keys that Rendezvous uses, under "tandem/<group name>/":
//
//   round         The announcement, "<attempt id> <world size>". It exists
//                 while rank 0 waits for the others, and is then deleted,
//                 unless a rank has died.
//   owners        The members' claims, one a line. It is set only on a store
//                 that rank 0 hosts, and tells the processes of another job
//                 whose store they have reached.
//   <id>/outcome  The result of barrier 0 of the attempt with that id, as an
//                 encoded Status.
//   <id>/left     How many ranks have left that attempt.
//   <id>/backend  The prefix of the backend's own keys.
//   <id>/program  The prefix of the program's own keys.
//   <id>/failure  The prefix of the keys that failure_vote.cc lists.
//   <id>/host/<boot id>/<network namespace>
//                 "<rank> " for each rank that has those ids and is not on the
//                 host of rank 0.
//
// attempt.cc lists the keys of an attempt's claims and barriers.

namespace tandem::c10d {
namespace {

constexpr std::string_view kLeftKey = "left";

// How long an orderly Leave waits for a store that does not answer.
constexpr absl::Duration kStoreResponseTimeout = absl::Seconds(10);

absl::Status ClosedDuringCreation() {
  return Cancelled("the group was closed during its creation");
}

// The store of a backend. The connection's own timeout is that of creation, but
// a backend that keeps the store waits there for its peers' operations.
class BackendStore final : public PrefixStore {
 public:
  BackendStore(std::string_view prefix, std::shared_ptr<Store> base,
               absl::Duration timeout)
      : PrefixStore(prefix, std::move(base)), timeout_(timeout) {}

  absl::Duration timeout() const override { return timeout_; }

 private:
  const absl::Duration timeout_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Rendezvous>> Rendezvous::Join(Options options) {
  std::shared_ptr<Rendezvous> rendezvous(new Rendezvous(std::move(options)));
  rendezvous->shortage_ = CheckMemoryAvailable(0, "joining");
  // One for LivenessSockets, and one for the store unless there is one already.
  rendezvous->shortage_.Update(CheckDescriptorsAvailable(
      rendezvous->store_ != nullptr ? 1 : 2, "joining"));
  if (rendezvous->store_ == nullptr) {
    TANDEM_ASSIGN_OR_RETURN(const StoreAddress address,
                            StoreAddressFromEnvironment());
    rendezvous->address_ = address;
    rendezvous->store_host_ = address.host;
    if (rendezvous->RankZeroHosts()) rendezvous->store_rank_ = 0;
    TANDEM_RETURN_IF_ERROR(rendezvous->ConnectToStore());
  }
  absl::Status status = rendezvous->Diagnose(rendezvous->AwaitAllRanks());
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
      arrival_timeout_(
          std::min(options.arrival_timeout.value_or(creation_timeout_),
                   creation_timeout_)),
      creation_deadline_(Deadline::After(creation_timeout_)),
      deadline_(
          std::min(creation_deadline_, Deadline::After(arrival_timeout_))),
      expected_(std::move(options.expected)),
      has_left_(std::move(options.has_left)),
      name_(options.name),
      member_key_(std::move(options.member_key)),
      prefix_(absl::StrFormat("tandem/%s/", options.name)),
      is_subgroup_(options.self.has_value()),
      claim_id_(UniqueId()),
      self_(Member::ThisProcess(placement_.rank)),
      hosted_(std::move(options.hosted)),
      store_(std::move(options.store)),
      store_host_(std::move(options.store_host)),
      store_rank_(options.store_rank) {
  // The parent has told cloned machines apart already.
  if (is_subgroup_) self_.kernel_id = options.self->kernel_id;
}

absl::StatusOr<absl::Span<const Member>> Rendezvous::members() {
  const MutexLock lock(mutex_);
  if (!members_.empty()) return members_;
  if (!attempt_) return FailedPrecondition("the group is closed");
  TANDEM_ASSIGN_OR_RETURN(const std::vector<std::string> claims,
                          attempt_->ReadValues(0));
  std::vector<Member> members;
  member_keys_.clear();
  for (const std::string& text : claims) {
    Claim claim = Claim::Parse(text);
    if (!claim.member) {
      return DataLoss("the store holds a damaged record of rank %d",
                      members.size());
    }
    members.push_back(*std::move(claim.member));
    member_keys_.push_back(std::move(claim.member_key));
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
  return std::make_shared<BackendStore>(
      attempt_->Key("backend"), store_,
      store_host_ ? std::max(store_->timeout(), timeout_) : store_->timeout());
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
  if (const auto host = std::ranges::find(ranks, store_rank_);
      host != ranks.end()) {
    options.store_rank = static_cast<int>(host - ranks.begin());
  }
  // A process from outside may be on a clone of a member's machine, so all
  // ranks must find out anew where they are.
  if (std::ranges::count(ranks, -1) > 0) return options;
  options.self = self_;
  for (size_t i = 0; i < ranks.size() && !members_.empty(); ++i) {
    options.expected.emplace_back(members_[ranks[i]]).rank =
        static_cast<int>(i);
  }
  return options;
}

absl::StatusOr<std::shared_ptr<Store>> Rendezvous::whole_store() {
  const MutexLock lock(mutex_);
  if (!attempt_) return FailedPrecondition("the group is closed");
  return store_;
}

void Rendezvous::MarkLeftOut(absl::Span<const int> survivors) {
  const MutexLock lock(mutex_);
  if (!attempt_) return;
  std::vector<std::string> keys = member_keys_;
  for (const int rank : survivors) {
    if (rank >= 0) keys[rank].clear();
  }
  for (const std::string& key : keys) {
    if (key.empty()) continue;
    // Not a Set, since the launcher deletes the key of a process that ends.
    store_->CompareSet(key, kMemberIsIn, kMemberIsOut).IgnoreError();
  }
}

absl::StatusOr<std::shared_ptr<Store>> Rendezvous::ProgramStore() {
  const MutexLock lock(mutex_);
  if (!attempt_) return FailedPrecondition("the group is closed");
  return std::make_shared<BackendStore>(attempt_->Key("program"), store_,
                                        std::max(store_->timeout(), timeout_));
}

void Rendezvous::MarkReplaced() {
  const MutexLock lock(leave_mutex_);
  is_replaced_ = true;
  const MutexLock inner_lock(mutex_);
  hosted_.reset();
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
  if (!member_key_.empty()) {
    TANDEM_RETURN_IF_ERROR(
        store_->CompareSet(member_key_, "", kMemberIsIn).status());
  }
  TANDEM_RETURN_IF_ERROR(PassBarrier(std::nullopt));
  complete_ = true;
  vote_.reset();
  liveness_.reset();
  return absl::OkStatus();
}

absl::Status Rendezvous::PassBarrier(std::optional<std::string_view> value) {
  vote_->CountBarrierEntryOrExit();
  const absl::Cleanup count_exit = [&] { vote_->CountBarrierEntryOrExit(); };
  TANDEM_RETURN_IF_ERROR(attempt_->Arrive(barriers_passed_, value));
  TANDEM_ASSIGN_OR_RETURN(
      const std::string result,
      attempt_->Await(
          barriers_passed_, deadline_, [&] { return CheckAlive(); }));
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
      attempt_ && !store_is_lost_ && !is_replaced_ &&
      store_->Wait({}, cause.ok() ? kStoreResponseTimeout : kLingerAfterError)
          .ok();
  if (store_answers) LeaveAttempt(cause);
  absl::Status status = store_answers && hosted_
                            ? AwaitOthersLeaving(cause, check_peers)
                            : absl::OkStatus();
  EndAttempt();
  const MutexLock inner_lock(mutex_);
  store_.reset();
  hosted_.reset();
  return status;
}

void Rendezvous::LeaveAttempt(const absl::Status& cause) {
  if (complete_) {
    attempt_->DeleteClaim();
    if (!host_key_.empty()) store_->Delete(host_key_).IgnoreError();
  } else {
    FailBarriers(Annotate(cause, self_.Describe())).IgnoreError();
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

  // A rank that arrived and then died will never leave. It may have died after
  // adding itself to the barrier's log, and before adding to its count.
  int64_t dead = 0;
  int64_t logged = 0;
  if (!complete_ && absl::IsUnavailable(cause)) {
    const std::vector<int> blamed = RanksAtFault(cause);
    const ValuesByRank log = attempt_->ReadArrivals(0).value_or(ValuesByRank());
    logged = std::ssize(log);
    for (const int rank :
         vote_->ReadAbsentRanks().value_or(std::vector<int>())) {
      if (log.contains(rank)) dead += std::ranges::count(blamed, rank);
    }
  }
  // A rank that has gone ends the wait, but not at once: another may still be
  // reading the result of the final barrier.
  Deadline stop_waiting = Deadline::Never();
  const auto all_are_gone = [&] {
    // After a failed creation no key is deleted, so count the ranks instead.
    if (!complete_) {
      return store_->Add(attempt_->Key(kLeftKey), 0).value_or(0) + dead >=
             std::max(logged, attempt_->CountArrivals(0).value_or(0));
    }
    std::erase_if(*keys, is_deleted);
    if (cause.ok() && !check_peers().ok()) {
      stop_waiting = std::min(stop_waiting, Deadline::After(kLingerAfterError));
    }
    return keys->empty() || stop_waiting.Expired();
  };
  if (PollUntil(Deadline::After(cause.ok() ? timeout_ : kLingerAfterError),
                all_are_gone)) {
    return absl::OkStatus();
  }
  return DeadlineExceeded("closed the store before all ranks had left it");
}

void Rendezvous::EndAttempt() {
  vote_.reset();
  liveness_.reset();
  const MutexLock lock(mutex_);
  attempt_.reset();
}

bool Rendezvous::PollUntil(Deadline deadline,
                           absl::FunctionRef<bool()> condition) {
  const BackOff back_off(absl::Microseconds(50), absl::Milliseconds(50));
  while (!condition()) {
    if (deadline.Expired()) return false;
    back_off.Sleep(deadline);
  }
  return true;
}

}  // namespace tandem::c10d
