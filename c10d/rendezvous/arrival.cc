// Implements the methods of Rendezvous (rendezvous.h) that take a rank to the
// store and through barrier 0. rendezvous.cc lists the keys.

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tandem/c10d/fault.h"
#include "tandem/c10d/rendezvous/rendezvous.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// How long a rank that starts after a death waits for a new rank 0 to show that
// the job has restarted. A rank 0 that hosts the store waits as long for such a
// rank. It is short because a death is to be reported within a second.
constexpr absl::Duration kWaitAfterDeath = absl::Milliseconds(400);

// The least time that the store has to answer a request, however short the
// timeout for creation is.
constexpr absl::Duration kMinStoreTimeout = absl::Seconds(2);

// Separates a boot id from what TellClonesApart adds to it.
constexpr char kCloneSeparator = '+';

// Returns the result that marks an attempt which a newer one has replaced.
absl::Status Superseded() { return absl::AbortedError("superseded"); }

std::pair<std::string, std::string> SplitAtSpace(const std::string& text) {
  return absl::StrSplit(text, absl::MaxSplits(' ', 1));
}

// Returns `member` without what TellClonesApart has added to its kernel id.
Member WithBootId(Member member) {
  member.kernel_id.resize(std::min(member.kernel_id.find(kCloneSeparator),
                                   member.kernel_id.size()));
  return member;
}

}  // namespace

absl::Status Rendezvous::ConnectToStore() {
  if (RankZeroHosts() && rank() == 0) {
    // A connection for each rank, the descriptors that the server leaves spare
    // (see TcpStoreServerOptions), and a few of its own.
    shortage_.Update(CheckDescriptorsAvailable(
        size() + std::min(size(), 128) + 6,
        absl::StrFormat("hosting the store of %d ranks", size())));
    TANDEM_ASSIGN_OR_RETURN(hosted_, HostedStore::Open(*address_, deadline_));
  }
  // A server that is short of descriptors may never accept this connection.
  const absl::Duration connect_timeout =
      hosted_ && !shortage_.ok()
          ? kLingerAfterError
          : absl::Ceil(deadline_.Remaining(), absl::Milliseconds(100));
  // The store's host connects directly: NAT may not forward a host's packets
  // back to itself.
  auto store = TcpStore::Connect(
      hosted_ ? hosted_->host() : address_->host, address_->port,
      {.timeout = std::max(creation_timeout_, kMinStoreTimeout),
       .connect_timeout = connect_timeout});
  if (!store.ok()) TANDEM_RETURN_IF_ERROR(shortage_);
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
  deadline_ = creation_deadline_;
  if (conflict_.ok()) {
    return size() == 1 ? absl::OkStatus() : vote_->StartAnswering();
  }
  // The group formed before this process could report its conflict. That group
  // is sound, so forget the attempt, or Leave would fail its barriers.
  EndAttempt();
  return Annotate(conflict_, "the group formed without this process");
}

absl::StatusOr<std::string> Rendezvous::RunAttemptAsRankZero() {
  const std::string id = UniqueId();
  BeginAttempt(id);
  if (shortage_.ok()) TANDEM_RETURN_IF_ERROR(liveness_->ListenLocally());
  // A subgroup learns of deaths on other hosts from its parent.
  const std::string endpoint = store_host_ && !is_subgroup_ && size() > 1
                                   ? liveness_->ListenOnTcp(*store_host_)
                                   : "";
  TANDEM_RETURN_IF_ERROR(EnterAttempt(placement_.size, endpoint));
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

  const auto check_arrivals = [&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(CheckAlive());
    // Not every rank is watched, but those of this host can be seen by pid.
    for (const auto& [rank, claim] :
         attempt_->ReadArrivals(0).value_or(ValuesByRank())) {
      const Member member = Claim::Parse(claim).member.value_or(self_);
      if (self_.SeesDead(member)) return member.Died();
    }
    return absl::OkStatus();
  };
  TANDEM_ASSIGN_OR_RETURN(std::string result,
                          attempt_->Await(0, deadline_, check_arrivals));
  if (result == EncodeStatus(Superseded())) return result;
  const absl::Status error = DecodeStatus(result);
  const bool is_death = absl::IsUnavailable(error);
  if (is_death && !RankZeroHosts()) return result;
  if (error.ok() && RankZeroHosts()) {
    TANDEM_ASSIGN_OR_RETURN(const auto claims, attempt_->ReadValues(0));
    TANDEM_RETURN_IF_ERROR(
        store_->Set(OwnersKey(), absl::StrJoin(claims, "\n")));
  } else if (!error.ok() && !absl::IsDeadlineExceeded(error)) {
    // Keep the announcement up briefly, so that ranks which are still on their
    // way learn of the error and need not time out.
    PollUntil(Deadline::After(is_death ? kWaitAfterDeath : kLingerAfterError),
              [&] {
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
  BeginAttempt(id);
  if (shortage_.ok()) TANDEM_RETURN_IF_ERROR(ConnectToRankZero());
  TANDEM_RETURN_IF_ERROR(EnterAttempt(announced_size, ""));

  absl::StatusOr<std::string> outcome = AwaitOutcome();
  if (!absl::IsDeadlineExceeded(outcome.status())) return outcome;
  // A death that AwaitOutcome did not accept was in an earlier run of the job.
  if (absl::IsUnavailable(vote_->known_cause())) return RankZeroDidNotArrive();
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
  const Stopwatch waited;
  while (true) {
    // Check before reading, since rank 0 may write the outcome and then exit.
    const absl::Status alive = CheckAlive();
    absl::StatusOr<std::string> outcome =
        store_->Get(attempt_->Key(kOutcomeKey),
                    std::min(MaxWaitForKey(placement_), deadline_.Remaining()));
    if (!absl::IsDeadlineExceeded(outcome.status()) || deadline_.Expired()) {
      return outcome;
    }
    // The failure of an attempt that an earlier job left is not this rank's. A
    // rank that has been claimed before shows such an attempt, and a connection
    // to rank 0 rules it out. With neither, only the failure's age can tell.
    const absl::Status cause = vote_->Poll();
    const bool is_ours =
        conflict_.ok() &&
        (liveness_->is_connected() ||
         (absl::IsUnavailable(cause) && vote_->is_cause_recent() &&
          waited.Elapsed() >= kWaitAfterDeath));
    if (!cause.ok() && is_ours) return EncodeStatus(cause);
    TANDEM_RETURN_IF_ERROR(alive);
  }
}

absl::Status Rendezvous::RankZeroDidNotArrive() const {
  return Blame(DeadlineExceeded("rank 0 did not arrive within %s",
                                absl::FormatDuration(arrival_timeout_)),
               {0});
}

absl::StatusOr<std::string> Rendezvous::AwaitAnnouncement() {
  while (true) {
    absl::StatusOr<std::string> announcement =
        store_->Get(AnnouncementKey(),
                    std::min(MaxWaitForKey(placement_), deadline_.Remaining()));
    if (announcement.ok()) return announcement;
    const bool timed_out = absl::IsDeadlineExceeded(announcement.status());
    if (timed_out && deadline_.Expired()) return RankZeroDidNotArrive();
    if (timed_out) {
      TANDEM_RETURN_IF_ERROR(CheckOwners());
      TANDEM_RETURN_IF_ERROR(CheckAlive());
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
    const Member owner = Claim::Parse(claim).member.value_or(Member());
    return WithBootId(self_).IsSameProcessAs(WithBootId(owner));
  };
  if (claims.empty() || std::ranges::any_of(claims, is_self)) {
    return absl::OkStatus();
  }
  return FailedPrecondition(
      "the store at %s belongs to another job, whose group is complete; its "
      "host is %s",
      HostPort(address_->host, address_->port),
      Claim::Parse(claims[0]).DescribeProcess());
}

void Rendezvous::BeginAttempt(const std::string& id) {
  attempt_id_ = id;
  attempt_ = AttemptWithId(id);
  host_key_.clear();
  liveness_.emplace(id, rank(), size());
  vote_.emplace(store_, attempt_->Key("failure/"), placement_);
}

absl::Status Rendezvous::ConnectToRankZero() {
  TANDEM_ASSIGN_OR_RETURN(const bool is_local, liveness_->ConnectLocally());
  if (is_subgroup_) return absl::OkStatus();
  self_ = WithBootId(self_);
  if (is_local) return absl::OkStatus();
  const Claim rank_zero = Claim::Parse(attempt_->ReadClaim(0).value_or(""));
  liveness_->ConnectOverTcp(rank_zero.endpoint);
  return TellClonesApart(rank_zero.member);
}

// The ranks that have the same ids list themselves under one key, each after it
// has begun to listen. All the ranks on one machine therefore find the same
// first rank in the list that they can reach, and that rank names the machine.
absl::Status Rendezvous::TellClonesApart(
    const std::optional<Member>& rank_zero) {
  // The socket exists if another process has this rank, which its claim shows.
  if (absl::Status status = liveness_->ListenLocally();
      !status.ok() && !absl::IsAlreadyExists(status)) {
    return status;
  }
  host_key_ = attempt_->Key(
      absl::StrFormat("host/%s/%s", self_.kernel_id, self_.network_id));
  TANDEM_RETURN_IF_ERROR(
      store_->Append(host_key_, absl::StrFormat("%d ", rank())));
  TANDEM_ASSIGN_OR_RETURN(const std::string list, store_->Get(host_key_));
  bool ids_are_taken = rank_zero && rank_zero->IsLocalTo(self_);
  int first = rank();
  for (const auto word : absl::StrSplit(list, ' ', absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(word, &first)) {
      return DataLoss("the store holds a damaged list of ranks");
    }
    TANDEM_ASSIGN_OR_RETURN(const bool is_here, liveness_->IsOnThisHost(first));
    if (is_here) break;
    ids_are_taken = true;
  }
  if (ids_are_taken) {
    absl::StrAppendFormat(&self_.kernel_id, "%c%d", kCloneSeparator, first);
  }
  return absl::OkStatus();
}

absl::Status Rendezvous::EnterAttempt(int announced_size,
                                      const std::string& endpoint) {
  const std::string claim =
      Claim{claim_id_, endpoint, self_, member_key_}.Serialize();
  TANDEM_ASSIGN_OR_RETURN(const std::string first_claim,
                          attempt_->ClaimRank(claim));
  conflict_ = Annotate(shortage_, self_.Describe());
  if (announced_size != placement_.size) {
    conflict_ = FailedPrecondition(
        "ranks disagree on the world size: %d on rank 0; %d on %s",
        announced_size, placement_.size, self_.Describe());
  } else if (first_claim != claim) {
    conflict_ = FailedPrecondition(
        "two processes claim rank %d: %s and %s", rank(),
        Claim::Parse(first_claim).DescribeProcess(), self_.Describe());
  }
  // Fail the barrier before arriving, or this arrival might make it succeed.
  if (conflict_.ok()) {
    liveness_->Introduce();
  } else {
    // Rank 0 may be leaving a failed attempt that this process was in before.
    liveness_.emplace(attempt_id_, rank(), size());
    conflict_ = Blame(conflict_, {rank()});
    TANDEM_RETURN_IF_ERROR(attempt_->FailBarrier(0, conflict_).status());
  }
  return attempt_->Arrive(0, claim);
}

RendezvousAttempt Rendezvous::AttemptWithId(std::string_view id) const {
  return {store_, absl::StrFormat("%s%s/", prefix_, id), placement_};
}

}  // namespace tandem::c10d
