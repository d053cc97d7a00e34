#include "tandem/c10d/rendezvous.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"

// The announcement is "<round id> <world size>" while rank 0 collects the
// others. Afterwards it is deleted; or, on a store that ends with this group,
// replaced by kClosed and the outcome, which tells latecomers whose store it
// is.

namespace tandem::c10d {
namespace {

constexpr std::string_view kClosed = "closed ";
constexpr std::string_view kOutcome = "outcome";
constexpr std::string_view kLeft = "left";

// After an error, how long rank 0 stays for the others to learn of it.
constexpr absl::Duration kLinger = absl::Seconds(1);

// How long an orderly end waits for a store that does not answer.
constexpr absl::Duration kPatienceWithStore = absl::Seconds(10);

absl::Status ClosedTooSoon() {
  return Cancelled("the group was closed during its creation");
}

// The verdict on a round that a newer one has replaced.
absl::Status Superseded() { return absl::AbortedError("superseded"); }

std::pair<std::string, std::string> SplitAtSpace(const std::string& text) {
  return absl::StrSplit(text, absl::MaxSplits(' ', 1));
}

std::optional<Member> HolderOf(const std::string& ticket) {
  return Member::Parse(SplitAtSpace(ticket).second);
}

std::string DescribeHolderOf(const std::string& ticket) {
  const std::optional<Member> holder = HolderOf(ticket);
  return holder ? holder->Describe() : "an unknown process";
}

// For conditions that no single key stands for. Returns whether it was met.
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

absl::StatusOr<std::shared_ptr<Rendezvous>> Rendezvous::Join(
    const Options& options) {
  std::shared_ptr<Rendezvous> rendezvous(new Rendezvous(options));
  if (options.store == nullptr) {
    TANDEM_ASSIGN_OR_RETURN(rendezvous->address_,
                            StoreAddressFromEnvironment());
    TANDEM_RETURN_IF_ERROR(rendezvous->Connect());
  }
  absl::Status status = rendezvous->Meet();
  if (status.ok()) return rendezvous;
  rendezvous->Leave(status, absl::OkStatus).IgnoreError();
  return status;
}

Rendezvous::Rendezvous(const Options& options)
    : placement_(options.placement),
      timeout_(options.timeout),
      deadline_(Deadline::After(options.timeout)),
      prefix_(absl::StrFormat("tandem/%s/", options.name)),
      self_(Member::ThisProcess(placement_.rank)),
      ticket_(absl::StrFormat("%s %s", UniqueId(), self_.Serialize())),
      store_(options.store) {}

absl::StatusOr<std::vector<std::string>> Rendezvous::Exchange(
    std::string_view value) {
  TANDEM_RETURN_IF_ERROR(round_->Arrive(gates_passed_, value));
  const auto check_members = [&] {
    for (const Member& member : members_) {
      TANDEM_RETURN_IF_ERROR(CheckAlive(member));
    }
    return absl::OkStatus();
  };
  TANDEM_ASSIGN_OR_RETURN(
      const std::string verdict,
      round_->Await(gates_passed_, deadline_, check_members));
  TANDEM_ASSIGN_OR_RETURN(Contributions contributions, DecodeVerdict(verdict));
  ++gates_passed_;
  std::vector<std::string> values(placement_.size);
  for (int rank = 0; rank < placement_.size; ++rank) {
    values[rank] = std::move(contributions[rank]);
  }
  return values;
}

absl::Status Rendezvous::Complete() {
  const MutexLock lock(leaving_);
  if (!round_) return ClosedTooSoon();
  TANDEM_RETURN_IF_ERROR(Exchange("").status());
  complete_ = true;
  return absl::OkStatus();
}

absl::Status Rendezvous::Leave(absl::Status cause,
                               absl::FunctionRef<absl::Status()> check_peers) {
  const MutexLock lock(leaving_);
  if (cause.ok() && !complete_) cause = ClosedTooSoon();
  // A store that is gone needs no tidying, and one that hangs must not hold
  // this rank for its whole timeout. A wait for no keys tells.
  const bool store_answers =
      round_ &&
      store_->Wait({}, cause.ok() ? kPatienceWithStore : kLinger).ok();
  absl::Status status =
      store_answers ? LeaveStore(cause, check_peers) : absl::OkStatus();
  round_.reset();
  store_.reset();
  server_.reset();
  return status;
}

absl::Status Rendezvous::LeaveStore(
    const absl::Status& cause, absl::FunctionRef<absl::Status()> check_peers) {
  if (!complete_) {
    // This rank may have failed just as its gate opened for the others.
    for (const int gate : {gates_passed_, gates_passed_ + 1}) {
      round_->Shut(gate, Annotate(cause, self_.Describe())).IgnoreError();
    }
  }
  const std::string left = round_->Key(kLeft);
  const bool tidy = complete_ && !RankZeroHosts();
  if (tidy) round_->DeleteClaim();
  if (store_->Add(left, 1).value_or(0) == placement_.size && tidy) {
    round_->DeleteGates(gates_passed_);
    store_->Delete(round_->Key(kOutcome)).IgnoreError();
    store_->Delete(left).IgnoreError();
  }
  if (server_ == nullptr) return absl::OkStatus();

  const auto all_are_gone = [&] {
    return store_->Add(left, 0).value_or(0) >=
               round_->CountArrivals(0).value_or(0) ||
           (cause.ok() && !check_peers().ok());
  };
  if (PollUntil(Deadline::After(cause.ok() ? timeout_ : kLinger),
                all_are_gone)) {
    return absl::OkStatus();
  }
  return DeadlineExceeded("closed the store before all ranks had left it");
}

absl::Status Rendezvous::CheckAlive(const Member& member) const {
  if (!self_.SeesDead(member)) return absl::OkStatus();
  return Unavailable("%s died", member.Describe());
}

absl::Status Rendezvous::Connect() {
  if (RankZeroHosts() && rank() == 0) {
    TANDEM_ASSIGN_OR_RETURN(
        server_, TcpStoreServer::Start(address_->host, address_->port));
  }
  auto store =
      TcpStore::Connect(address_->host, address_->port,
                        {.timeout = timeout_,
                         .connect_timeout = absl::Ceil(
                             deadline_.Remaining(), absl::Milliseconds(100))});
  if (absl::IsDeadlineExceeded(store.status()) && RankZeroHosts()) {
    return Annotate(store.status(), "rank 0 did not arrive");
  }
  TANDEM_ASSIGN_OR_RETURN(store_, std::move(store));
  return absl::OkStatus();
}

absl::Status Rendezvous::Meet() {
  absl::StatusOr<std::string> outcome = rank() == 0 ? Lead() : Follow();
  // A rank 0 whose round was replaced follows too, and so exposes the double
  // claim.
  while (outcome.ok() && *outcome == EncodeFailure(Superseded())) {
    outcome = Follow();
  }
  TANDEM_RETURN_IF_ERROR(outcome.status());
  return Admit(*outcome);
}

absl::StatusOr<std::string> Rendezvous::Lead() {
  const std::string id = UniqueId();
  TANDEM_RETURN_IF_ERROR(Enter(id, placement_.size));
  const std::string announcement =
      absl::StrFormat("%s %d", id, placement_.size);
  std::string replaced;
  while (true) {
    TANDEM_ASSIGN_OR_RETURN(
        std::string held,
        store_->CompareSet(AnnouncementKey(), replaced, announcement));
    if (held == announcement) break;
    // Getting back what was expected means that the key has been deleted since.
    replaced = held == replaced ? "" : std::move(held);
  }
  if (!replaced.empty()) {
    Round stale = RoundFor(SplitAtSpace(replaced).first);
    TANDEM_RETURN_IF_ERROR(stale.Shut(0, Superseded()).status());
    TANDEM_RETURN_IF_ERROR(
        store_->CompareSet(stale.Key(kOutcome), "", EncodeFailure(Superseded()))
            .status());
  }

  const auto check_arrivals = [&] {
    for (const auto& [rank, ticket] :
         round_->ReadContributions(0).value_or(Contributions())) {
      TANDEM_RETURN_IF_ERROR(CheckAlive(HolderOf(ticket).value_or(self_)));
    }
    return absl::OkStatus();
  };
  TANDEM_ASSIGN_OR_RETURN(std::string verdict,
                          round_->Await(0, deadline_, check_arrivals));
  if (verdict == EncodeFailure(Superseded())) return verdict;
  if (const absl::Status error = DecodeVerdict(verdict).status();
      !error.ok() && !absl::IsDeadlineExceeded(error)) {
    PollUntil(Deadline::After(kLinger), [&] {
      return round_->CountArrivals(0).value_or(placement_.size) >=
             placement_.size;
    });
  }
  // Withdrawn first, so that no rank meets this round again for its next group.
  TANDEM_RETURN_IF_ERROR(
      RankZeroHosts()
          ? store_->Set(AnnouncementKey(), std::string(kClosed) + verdict)
          : store_->Delete(AnnouncementKey()).status());
  return store_->CompareSet(round_->Key(kOutcome), "", verdict);
}

absl::StatusOr<std::string> Rendezvous::Follow() {
  TANDEM_ASSIGN_OR_RETURN(const std::string announcement, AwaitAnnouncement());
  const auto [id, size_text] = SplitAtSpace(announcement);
  int leaders_size = 0;
  if (!absl::SimpleAtoi(size_text, &leaders_size)) {
    return DataLoss("the store holds a damaged announcement");
  }
  TANDEM_RETURN_IF_ERROR(Enter(id, leaders_size));

  const std::string outcome_key = round_->Key(kOutcome);
  absl::StatusOr<std::string> outcome =
      store_->Get(outcome_key, deadline_.Remaining());
  if (!absl::IsDeadlineExceeded(outcome.status())) return outcome;
  // Shut the gate, naming the missing ranks, and let rank 0 pass that on.
  TANDEM_ASSIGN_OR_RETURN(std::string verdict,
                          round_->Await(0, deadline_, absl::OkStatus));
  if (!DecodeVerdict(verdict).ok()) return verdict;
  outcome = store_->Get(outcome_key, kLinger);
  if (!outcome.ok()) return Annotate(outcome.status(), "rank 0 did not answer");
  return outcome;
}

absl::StatusOr<std::string> Rendezvous::AwaitAnnouncement() {
  while (true) {
    absl::StatusOr<std::string> announcement =
        store_->Get(AnnouncementKey(), deadline_.Remaining());
    if (announcement.ok() && announcement->starts_with(kClosed)) {
      const absl::StatusOr<Contributions> owners =
          DecodeVerdict(announcement->substr(kClosed.size()));
      const auto is_self = [&](const auto& owner) {
        return self_.IsSameProcessAs(HolderOf(owner.second).value_or(Member()));
      };
      if (owners.ok() && !owners->empty() &&
          std::none_of(owners->begin(), owners->end(), is_self)) {
        return FailedPrecondition(
            "the store at %s belongs to another job, whose group is complete; "
            "its host is %s",
            HostPort(address_->host, address_->port),
            DescribeHolderOf(owners->begin()->second));
      }
      // It served this job's last attempt. Nothing sets this key, so the wait
      // ends when the store does.
      announcement = store_->Get(prefix_ + "never", deadline_.Remaining());
    }
    if (announcement.ok()) return announcement;
    if (absl::IsDeadlineExceeded(announcement.status())) {
      return DeadlineExceeded("rank 0 did not arrive within %s",
                              absl::FormatDuration(timeout_));
    }
    if (!absl::IsUnavailable(announcement.status()) || !RankZeroHosts() ||
        deadline_.Expired()) {
      return announcement;
    }
    TANDEM_RETURN_IF_ERROR(Connect());
  }
}

absl::Status Rendezvous::Enter(const std::string& id, int leaders_size) {
  round_ = RoundFor(id);
  TANDEM_ASSIGN_OR_RETURN(const std::string holder, round_->Claim(ticket_));
  absl::Status conflict;
  if (leaders_size != placement_.size) {
    conflict = FailedPrecondition(
        "ranks disagree on the world size: %d on rank 0; %d on %s",
        leaders_size, placement_.size, self_.Describe());
  } else if (holder != ticket_) {
    conflict =
        FailedPrecondition("two processes claim rank %d: %s and %s", rank(),
                           DescribeHolderOf(holder), self_.Describe());
  }
  // Before arriving, or this arrival might open the gate.
  if (!conflict.ok()) {
    TANDEM_RETURN_IF_ERROR(round_->Shut(0, conflict).status());
  }
  return round_->Arrive(0, ticket_);
}

absl::Status Rendezvous::Admit(std::string_view outcome) {
  TANDEM_ASSIGN_OR_RETURN(Contributions tickets, DecodeVerdict(outcome));
  if (tickets[rank()] != ticket_) {
    round_.reset();  // That group is sound, and not ours to disturb.
    return FailedPrecondition(
        "the group formed without this process; it has %s",
        DescribeHolderOf(tickets[rank()]));
  }
  for (int rank = 0; rank < placement_.size; ++rank) {
    std::optional<Member> member = HolderOf(tickets[rank]);
    if (!member) {
      return DataLoss("the store holds a damaged record of rank %d", rank);
    }
    members_.push_back(*std::move(member));
  }
  gates_passed_ = 1;
  return absl::OkStatus();
}

Round Rendezvous::RoundFor(std::string_view id) const {
  return {store_, absl::StrFormat("%s%s/", prefix_, id), placement_};
}

}  // namespace tandem::c10d
