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

// The announcement is "<round id> <world size>" while rank 0 collects the
// others, and is then deleted. On a store that rank 0 hosts it leaves the
// owners' tickets behind, which tell another job's processes whose store it is.

namespace tandem::c10d {
namespace {

constexpr std::string_view kOutcome = "outcome";
constexpr std::string_view kLeft = "left";

// After an error, how long rank 0 stays for the others to learn of it.
constexpr absl::Duration kLinger = absl::Seconds(1);

constexpr absl::Duration kLookInterval = absl::Milliseconds(200);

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

absl::StatusOr<std::shared_ptr<Rendezvous>> Rendezvous::Join(Options options) {
  std::shared_ptr<Rendezvous> rendezvous(new Rendezvous(std::move(options)));
  if (rendezvous->store_ == nullptr) {
    TANDEM_ASSIGN_OR_RETURN(const StoreAddress address,
                            StoreAddressFromEnvironment());
    rendezvous->address_ = address;
    rendezvous->store_host_ = address.host;
    TANDEM_RETURN_IF_ERROR(rendezvous->Connect());
  }
  absl::Status status = rendezvous->Meet();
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
          options.patience.value_or(creation_timeout_of_subgroups_)),
      deadline_(Deadline::After(creation_timeout_)),
      expected_(std::move(options.expected)),
      has_left_(std::move(options.has_left)),
      prefix_(absl::StrFormat("tandem/%s/", options.name)),
      self_(Member::ThisProcess(placement_.rank)),
      ticket_(absl::StrFormat("%s %s", UniqueId(), self_.Serialize())),
      hosted_(std::move(options.hosted)),
      store_(std::move(options.store)),
      store_host_(std::move(options.store_host)) {}

absl::StatusOr<absl::Span<const Member>> Rendezvous::members() {
  const MutexLock lock(mutex_);
  if (!members_.empty()) return members_;
  if (!round_) return FailedPrecondition("the group is closed");
  TANDEM_ASSIGN_OR_RETURN(const std::vector<std::string> tickets,
                          round_->ReadValues(0));
  std::vector<Member> members;
  for (const std::string& ticket : tickets) {
    std::optional<Member> member = HolderOf(ticket);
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
  TANDEM_RETURN_IF_ERROR(PassGate(value));
  return round_->ReadValues(gates_passed_ - 1);
}

std::shared_ptr<Store> Rendezvous::store() const {
  return std::make_shared<PrefixStore>(round_->Key("backend"), store_);
}

absl::StatusOr<Rendezvous::Options> Rendezvous::ForSubgroup(
    absl::Span<const int> ranks, std::string_view name) {
  const MutexLock lock(mutex_);
  if (!round_) return FailedPrecondition("the group is closed");
  Options options = {
      .placement = {static_cast<int>(std::ranges::find(ranks, rank()) -
                                     ranks.begin()),
                    static_cast<int>(ranks.size())},
      .timeout = timeout_,
      .store = store_,
      .name = absl::StrFormat("%s/%s", round_id_, name),
      .creation_timeout = creation_timeout_of_subgroups_,
      .store_host = store_host_,
      .hosted = hosted_ ? hosted_->Share() : nullptr};
  for (size_t i = 0; i < ranks.size() && !members_.empty(); ++i) {
    options.expected.emplace_back(members_[ranks[i]]).rank =
        static_cast<int>(i);
  }
  return options;
}

absl::StatusOr<std::shared_ptr<Store>> Rendezvous::KeysFor(
    std::string_view purpose) {
  const MutexLock lock(mutex_);
  if (!round_) return FailedPrecondition("the group is closed");
  return std::make_shared<PrefixStore>(round_->Key(purpose), store_);
}

absl::Status Rendezvous::CheckStore(absl::Duration timeout) {
  const MutexLock lock(leaving_);
  if (!round_) return FailedPrecondition("the group is closed");
  TANDEM_RETURN_IF_ERROR(store_->Wait({}, timeout));
  TANDEM_ASSIGN_OR_RETURN(const bool is_known, round_->HasClaim());
  if (is_known) return absl::OkStatus();
  return Unavailable("this one has lost the group's keys, as by a restart");
}

absl::Status Rendezvous::Complete() {
  const MutexLock lock(leaving_);
  if (!round_) return ClosedTooSoon();
  TANDEM_RETURN_IF_ERROR(PassGate(""));
  complete_ = true;
  return absl::OkStatus();
}

absl::Status Rendezvous::PassGate(std::string_view value) {
  TANDEM_RETURN_IF_ERROR(round_->Arrive(gates_passed_, value));
  const auto check_members = [&] {
    if (rank() == 0) members().IgnoreError();  // So that someone knows them.
    return CheckAlive(known_members());
  };
  TANDEM_ASSIGN_OR_RETURN(
      const std::string verdict,
      round_->Await(gates_passed_, deadline_, check_members));
  TANDEM_RETURN_IF_ERROR(DecodeStatus(verdict));
  ++gates_passed_;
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
  if (store_answers) LeaveRound(cause);
  absl::Status status = store_answers && hosted_
                            ? AwaitOthers(cause, check_peers)
                            : absl::OkStatus();
  const MutexLock inner_lock(mutex_);
  round_.reset();
  store_.reset();
  hosted_.reset();
  return status;
}

void Rendezvous::LeaveRound(const absl::Status& cause) {
  if (complete_) {
    round_->DeleteClaim();
  } else {
    // This rank may have failed just as its gate opened for the others.
    for (const int gate : {gates_passed_, gates_passed_ + 1}) {
      round_->Shut(gate, Annotate(cause, self_.Describe())).IgnoreError();
    }
  }
  if (store_->Add(round_->Key(kLeft), 1).value_or(0) != size() || !complete_) {
    return;
  }
  round_->DeleteGates(gates_passed_);
  if (RankZeroHosts()) store_->Delete(OwnersKey()).IgnoreError();
  store_->Delete(round_->Key(kLeft)).IgnoreError();
  store_->Delete(round_->Key(kOutcome))
      .IgnoreError();  // Last: see AwaitOthers.
}

absl::Status Rendezvous::AwaitOthers(
    const absl::Status& cause, absl::FunctionRef<absl::Status()> check_peers) {
  const auto is_deleted = [&](const std::string& key) {
    return !store_->Check({key}).value_or(false);
  };
  const std::string outcome = round_->Key(kOutcome);
  // After a failure some rank may never leave, so no other group waits for
  // that.
  std::optional<std::vector<std::string>> keys = hosted_->Depart(
      cause.ok() ? std::optional(outcome) : std::nullopt, is_deleted);
  if (!keys) return absl::OkStatus();
  if (!cause.ok() && complete_) keys->push_back(outcome);

  const auto all_are_gone = [&] {
    if (!complete_) {
      return store_->Add(round_->Key(kLeft), 0).value_or(0) >=
             round_->CountArrivals(0).value_or(0);
    }
    std::erase_if(*keys, is_deleted);
    return keys->empty() || (cause.ok() && !check_peers().ok());
  };
  if (PollUntil(Deadline::After(cause.ok() ? timeout_ : kLinger),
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

absl::Status Rendezvous::Connect() {
  if (RankZeroHosts() && rank() == 0) {
    TANDEM_ASSIGN_OR_RETURN(hosted_,
                            HostedStore::Open(address_->host, address_->port));
  }
  auto store =
      TcpStore::Connect(address_->host, address_->port,
                        {.timeout = std::max(timeout_, creation_timeout_),
                         .connect_timeout = absl::Ceil(
                             deadline_.Remaining(), absl::Milliseconds(100))});
  if (absl::IsDeadlineExceeded(store.status()) && RankZeroHosts()) {
    return Blame(Annotate(store.status(), "rank 0 did not arrive"), {0});
  }
  TANDEM_ASSIGN_OR_RETURN(store_, std::move(store));
  return absl::OkStatus();
}

absl::Status Rendezvous::Meet() {
  absl::StatusOr<std::string> outcome = rank() == 0 ? Lead() : Follow();
  // A rank 0 whose round was replaced follows too, and so exposes the double
  // claim.
  while (outcome.ok() && *outcome == EncodeStatus(Superseded())) {
    outcome = Follow();
  }
  TANDEM_RETURN_IF_ERROR(outcome.status());
  TANDEM_RETURN_IF_ERROR(DecodeStatus(*outcome));
  gates_passed_ = 1;
  if (conflict_.ok()) return absl::OkStatus();
  round_.reset();  // That group is sound, and not ours to disturb.
  return Annotate(conflict_, "the group formed without this process");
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
    RendezvousAttempt stale = RoundFor(SplitAtSpace(replaced).first);
    TANDEM_RETURN_IF_ERROR(stale.Shut(0, Superseded()).status());
    TANDEM_RETURN_IF_ERROR(
        store_->CompareSet(stale.Key(kOutcome), "", EncodeStatus(Superseded()))
            .status());
  }

  const auto check_arrivals = [&] {
    for (const auto& [rank, ticket] :
         round_->ReadArrivals(0).value_or(Contributions())) {
      TANDEM_RETURN_IF_ERROR(CheckAlive({HolderOf(ticket).value_or(self_)}));
    }
    return CheckAlive(expected_);
  };
  TANDEM_ASSIGN_OR_RETURN(std::string verdict,
                          round_->Await(0, deadline_, check_arrivals));
  if (verdict == EncodeStatus(Superseded())) return verdict;
  const absl::Status error = DecodeStatus(verdict);
  if (error.ok() && RankZeroHosts()) {
    TANDEM_ASSIGN_OR_RETURN(const auto tickets, round_->ReadValues(0));
    TANDEM_RETURN_IF_ERROR(
        store_->Set(OwnersKey(), absl::StrJoin(tickets, "\n")));
  } else if (!error.ok() && !absl::IsDeadlineExceeded(error)) {
    PollUntil(Deadline::After(kLinger), [&] {
      return round_->CountArrivals(0).value_or(placement_.size) >=
             placement_.size;
    });
  }
  // Withdrawn first, so that no rank meets this round again for its next group.
  TANDEM_RETURN_IF_ERROR(store_->Delete(AnnouncementKey()).status());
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

  absl::StatusOr<std::string> outcome = AwaitOutcome();
  if (!absl::IsDeadlineExceeded(outcome.status())) return outcome;
  // Shut the gate, naming the missing ranks, and let rank 0 pass that on.
  TANDEM_ASSIGN_OR_RETURN(std::string verdict,
                          round_->Await(0, deadline_, absl::OkStatus));
  if (!DecodeStatus(verdict).ok()) return verdict;
  outcome = store_->Get(round_->Key(kOutcome), kLinger);
  if (outcome.ok()) return outcome;
  return Blame(Annotate(outcome.status(), "rank 0 did not answer"), {0});
}

// Rank 0 looks after the others meanwhile, and they after it.
absl::StatusOr<std::string> Rendezvous::AwaitOutcome() {
  while (true) {
    const absl::Status leader =
        CheckAlive(absl::MakeSpan(expected_).subspan(0, 1));
    absl::StatusOr<std::string> outcome = store_->Get(
        round_->Key(kOutcome),
        std::min(expected_.empty() ? creation_timeout_ : kLookInterval,
                 deadline_.Remaining()));
    if (!absl::IsDeadlineExceeded(outcome.status()) || deadline_.Expired()) {
      return outcome;
    }
    TANDEM_RETURN_IF_ERROR(leader);
  }
}

absl::StatusOr<std::string> Rendezvous::AwaitAnnouncement() {
  // If rank 0 hosts the store, it announces as soon as that is up; so a wait of
  // any length raises the question whose store this is.
  const absl::Duration interval =
      RankZeroHosts() || !expected_.empty() ? kLookInterval : creation_timeout_;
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
      // That store served this job's last group, and has ended with it.
      TANDEM_RETURN_IF_ERROR(Connect());
    } else {
      return announcement;
    }
  }
}

absl::Status Rendezvous::CheckOwners() const {
  const std::vector<std::string> tickets = absl::StrSplit(
      store_->Get(OwnersKey(), absl::ZeroDuration()).value_or(""), '\n',
      absl::SkipEmpty());
  const auto is_self = [&](const std::string& ticket) {
    return self_.IsSameProcessAs(HolderOf(ticket).value_or(Member()));
  };
  if (tickets.empty() || std::ranges::any_of(tickets, is_self)) {
    return absl::OkStatus();
  }
  return FailedPrecondition(
      "the store at %s belongs to another job, whose group is complete; its "
      "host is %s",
      HostPort(address_->host, address_->port), DescribeHolderOf(tickets[0]));
}

absl::Status Rendezvous::Enter(const std::string& id, int leaders_size) {
  round_id_ = id;
  round_ = RoundFor(id);
  TANDEM_ASSIGN_OR_RETURN(const std::string holder, round_->Claim(ticket_));
  conflict_ = absl::OkStatus();
  if (leaders_size != placement_.size) {
    conflict_ = FailedPrecondition(
        "ranks disagree on the world size: %d on rank 0; %d on %s",
        leaders_size, placement_.size, self_.Describe());
  } else if (holder != ticket_) {
    conflict_ =
        FailedPrecondition("two processes claim rank %d: %s and %s", rank(),
                           DescribeHolderOf(holder), self_.Describe());
  }
  // Before arriving, or this arrival might open the gate.
  if (!conflict_.ok()) {
    conflict_ = Blame(conflict_, {rank()});
    TANDEM_RETURN_IF_ERROR(round_->Shut(0, conflict_).status());
  }
  return round_->Arrive(0, ticket_);
}

RendezvousAttempt Rendezvous::RoundFor(std::string_view id) const {
  return {store_, absl::StrFormat("%s%s/", prefix_, id), placement_};
}

}  // namespace tandem::c10d
