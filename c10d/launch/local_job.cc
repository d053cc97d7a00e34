#include "tandem/c10d/launch/local_job.h"

#include <algorithm>
#include <csignal>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tandem/c10d/launch/job_store.h"
#include "tandem/c10d/launch/summary.h"
#include "tandem/c10d/launch/unix_group.h"
#include "tandem/core/errors/exit_code.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d::launcher {
namespace {

// How often to check on a Unix process group whose leader has exited. The
// kernel has no notification for the end of a group.
constexpr absl::Duration kGroupPollInterval = absl::Milliseconds(50);

// How often to check for a leader's exit without a SIGCHLD, which another
// thread of the caller's may have taken.
constexpr absl::Duration kExitPollInterval = absl::Milliseconds(250);

// How long to wait for the store to confirm what is known of a member key.
constexpr absl::Duration kKeyCheckTimeout = absl::Seconds(2);

}  // namespace

LocalJob::LocalJob(const LaunchOptions& options, StoreAddress store,
                   const std::string& node_id, JobView view, Console& console)
    : options_(options),
      store_(std::move(store)),
      node_(*view.record.Find(node_id)),
      console_(console),
      view_(std::move(view)),
      group_has_formed_(node_.late),
      early_restarts_(node_.ranks) {}

void LocalJob::Start() {
  if (node_.late) {
    console_.Print("joining the running job as " + DescribeNode(node_));
  }
  for (int rank = 0; rank < node_.ranks && start_error_.ok(); ++rank) {
    start_error_ = StartRank(rank, /*joins=*/node_.late);
  }
  if (start_error_.ok()) return;
  stopping_ = true;
  for (Rank& rank : ranks_) {
    rank.process->TellToStop(SIGKILL, absl::ZeroDuration());
  }
  // The first group needs this node's ranks, but a running job does not.
  if (node_.late) return;
  RecordFatalFailure(
      {.node_id = node_.id,
       .description = absl::StrCat(
           DescribeNode(node_), " could not start: ", start_error_.message())});
}

absl::Status LocalJob::StartRank(int local_rank, bool joins) {
  RankRole role = {local_rank, joins};
  if (options_.replace > 0) {
    role.member_key = MemberKey(view_.record, node_.id, processes_started_++);
  }
  TANDEM_ASSIGN_OR_RETURN(
      std::unique_ptr<RankProcess> process,
      RankProcess::Start(
          options_, node_.first_rank + local_rank,
          RankEnvironment(options_, store_, view_.record, node_, role),
          console_));
  ranks_.push_back({std::move(role), std::move(process)});
  return absl::OkStatus();
}

void LocalJob::SetView(JobView view) {
  view_ = std::move(view);
  store_silence_ = absl::ZeroDuration();
  since_advance_ = Stopwatch();
  for (Rank& rank : ranks_) {
    if (rank.was_admitted || !HasSetKey(rank)) continue;
    rank.was_admitted = true;
    group_has_formed_ = true;
    if (node_.late) ++report_.replaced;
  }
}

Deadline LocalJob::AddToPoll(std::vector<pollfd>& watched) const {
  Deadline wake_at =
      std::min(poll_groups_at_, Deadline::After(kExitPollInterval));
  for (const Rank& rank : ranks_) {
    wake_at = std::min(wake_at, rank.process->AddToPoll(watched));
  }
  return wake_at;
}

void LocalJob::PollRanks() {
  bool found_exit = false;
  for (Rank& rank : ranks_) {
    const std::optional<ExitStatus> status = rank.process->Poll();
    if (!status) continue;
    found_exit = true;
    NoteExit(rank, *status);
  }
  if (!found_exit || IsFinishing()) return;
  // Report a member's failure at once, ahead of the failures that it causes on
  // other hosts. Whether any other exit is a failure depends on the member key.
  for (const Rank* rank : RanksWithPendingExit()) {
    if (!rank->exit->status.ok() && IsMember(*rank)) {
      RecordFirstFailure(rank->exit->failure);
    }
  }
}

void LocalJob::NoteExit(Rank& rank, ExitStatus status) {
  ++exits_;
  since_last_exit_ = Stopwatch();
  poll_groups_at_ = Deadline::After(absl::ZeroDuration());
  // How a rank ends after it was told to stop says nothing about the job.
  if (rank.process->told_to_stop()) return;
  rank.exit = {.status = status,
               .decide_at = Deadline::After(kKeyCheckTimeout)};
  if (status.ok()) return;
  rank.exit->failure = {
      .node_id = node_.id,
      .description = DescribeExit(rank, status, /*with_host=*/true),
      .exit_code = status.shell_code(),
      .killed = status.signal != 0,
      .last_lines = LastLines(rank.process->LastOutput())};
}

std::vector<LocalJob::Rank*> LocalJob::RanksWithPendingExit() {
  std::vector<Rank*> exited;
  for (Rank& rank : ranks_) {
    if (rank.exit) exited.push_back(&rank);
  }
  std::ranges::sort(exited, {}, [](const Rank* rank) {
    const ExitStatus& status = rank->exit->status;
    return std::tuple(!status.ok(), status.signal == 0, rank->role.local_rank);
  });
  return exited;
}

void LocalJob::Advance() {
  // Advance runs at least every kExitPollInterval, unless this process is
  // suspended.
  store_silence_ +=
      std::min(std::exchange(since_advance_, {}).Elapsed(), kExitPollInterval);
  if (view_.record.fatal_failure) stopping_ = true;
  KillLeftOutRanks();
  const std::vector<Replacement> replacements = ResolveExits();
  FailIfNobodyCanAdmit(/*about_to_start=*/!replacements.empty());
  for (const Replacement& replacement : replacements) {
    if (!stopping_) Replace(replacement);
  }
  StopRanks();
}

void LocalJob::KillLeftOutRanks() {
  for (Rank& rank : ranks_) {
    if (!IsLeftOut(rank) || rank.killed_left_out ||
        rank.process->leader_exited()) {
      continue;
    }
    rank.killed_left_out = true;
    rank.process->Signal(SIGKILL);
    console_.Print(
        absl::StrFormat("the job left out rank %d (pid %d) on %s; killing it",
                        node_.first_rank + rank.role.local_rank,
                        rank.process->pid(), node_.host));
  }
}

std::vector<LocalJob::Replacement> LocalJob::ResolveExits() {
  std::vector<Replacement> replacements;
  for (Rank* rank : RanksWithPendingExit()) {
    if (ExitAwaitsStore(*rank)) {
      if (rank->exit->decide_at.Expired()) AnnounceWaitForStore(*rank->exit);
      continue;
    }
    const PendingExit exit = *std::exchange(rank->exit, std::nullopt);
    if (!ResolveExit(*rank, exit)) continue;
    replacements.push_back({rank, exit, BudgetUsedWith(*rank)});
    ChargeBudget(*rank);
  }
  return replacements;
}

bool LocalJob::ExitAwaitsStore(const Rank& rank) const {
  if (options_.replace == 0 || stopping_ || KeysAreCurrent()) return false;
  if (rank.exit->status.ok()) {
    return !IsMember(rank) && !rank.exit->decide_at.Expired();
  }
  // A replacement can do nothing without the store, so wait for as long as the
  // store may come back.
  if (MayReplace(rank)) return CheckStore().ok();
  return !rank.exit->decide_at.Expired();
}

void LocalJob::AnnounceWaitForStore(PendingExit& exit) {
  if (exit.status.ok() || std::exchange(exit.announced, true)) return;
  console_.Print(absl::StrFormat(
      "%s; waiting for the store at %s before replacing it",
      exit.failure.description, HostPort(store_.host, store_.port)));
}

bool LocalJob::ResolveExit(const Rank& rank, const PendingExit& exit) {
  if (exit.status.ok()) {
    if (IsMember(rank)) report_.finishing = true;
    return false;
  }
  // A finishing job needs only its members.
  if (IsFinishing() && !IsMember(rank)) return false;
  if (!IsSpare(rank)) RecordFirstFailure(exit.failure);
  if (!MayReplace(rank)) {
    RecordLoss(rank, exit);
    return false;
  }
  if (stopping_) return false;
  const absl::Status store = CheckStore();
  if (store.ok()) return true;
  console_.Print(absl::StrCat(exit.failure.description,
                              "; cannot replace it: ", store.message()));
  admission_error_.Update(store);
  stopping_waiting_ = true;
  return false;
}

bool LocalJob::MayReplace(const Rank& rank) const {
  return !IsFinishing() && BudgetUsedWith(rank) <= options_.replace;
}

int LocalJob::BudgetUsedWith(const Rank& rank) const {
  const int rounds = std::ranges::max(early_restarts_);
  if (group_has_formed_) return rounds + joiners_started_ + 1;
  return std::max(rounds, early_restarts_[rank.role.local_rank] + 1);
}

void LocalJob::ChargeBudget(const Rank& rank) {
  ++(group_has_formed_ ? joiners_started_
                       : early_restarts_[rank.role.local_rank]);
}

absl::Status LocalJob::CheckStore() const {
  if (view_.record.lost_by_store) {
    return Unavailable(
        "the store at %s has lost the job's record, as by a restart without a "
        "journal",
        HostPort(store_.host, store_.port));
  }
  if (store_silence_ >= options_.meeting_timeout && !HasLiveMembers()) {
    return Unavailable(
        "the store at %s has not answered for %s, and no member of the job is "
        "left on this host",
        HostPort(store_.host, store_.port),
        absl::FormatDuration(options_.meeting_timeout));
  }
  return absl::OkStatus();
}

void LocalJob::FailIfNobodyCanAdmit(bool about_to_start) {
  if (stopping_ || stopping_waiting_ || IsFinishing()) return;
  if (!group_has_formed_ || HasMembers()) return;
  const auto is_waiting = [this](const Rank& rank) {
    return IsWaiting(rank) && !rank.process->leader_exited();
  };
  if (!about_to_start && std::ranges::none_of(ranks_, is_waiting)) return;

  if (const absl::Status store = CheckStore(); !store.ok()) {
    admission_error_.Update(store);
    stopping_waiting_ = true;
  } else if (KeysAreCurrent() && !OtherNodesHaveMembers()) {
    // The other launchers are not told. One that is only cut off may still have
    // members, which must go on.
    stopping_ = true;
    const Failure failure = CurrentRecord().first_failure.value_or(
        Failure{.description = "the other launchers have ended"});
    admission_error_.Update(WithExitCode(
        Unavailable("%s; no member of the job is left", failure.description),
        failure.exit_code));
  }
}

void LocalJob::Replace(const Replacement& replacement) {
  const auto& [failed, exit, number] = replacement;
  const absl::Status started =
      StartRank(failed->role.local_rank, /*joins=*/group_has_formed_);
  if (!started.ok()) {
    console_.Print(absl::StrCat(exit.failure.description,
                                "; cannot replace it: ", started.message()));
    RecordLoss(*failed, exit);
    return;
  }
  if (!node_.late) ++report_.replaced;
  console_.Print(absl::StrFormat("%s; started replacement %d of at most %d",
                                 exit.failure.description, number,
                                 options_.replace));
}

void LocalJob::RecordFirstFailure(const Failure& failure) {
  if (report_.first_failure || view_.record.first_failure) return;
  report_.first_failure = failure;
}

void LocalJob::RecordLoss(const Rank& rank, const PendingExit& exit) {
  // The others cannot do the last work of a member that is killed as the job
  // finishes, which may be to write the results.
  const bool is_too_late = options_.replace > 0 && IsFinishing();
  losses_.push_back(
      {DescribeExit(rank, exit.status, /*with_host=*/options_.nodes > 1),
       exit.status, /*is_excusable=*/exit.status.signal != 0 && !is_too_late});
  if (options_.keep_going) return;
  if (IsSpare(rank)) {
    stopping_waiting_ = true;
    return;
  }
  stopping_ = true;
  RecordFatalFailure(exit.failure);
}

void LocalJob::RecordFatalFailure(const Failure& failure) {
  if (report_.fatal_failure || view_.record.fatal_failure) return;
  report_.fatal_failure = failure;
  report_.fatal_failure->last_lines.clear();
}

void LocalJob::StopRanks() {
  // A process that seems to be waiting may just have been admitted. So ask the
  // store first, unless it stays away.
  const bool stop_waiting = (IsFinishing() || stopping_waiting_) &&
                            (KeysAreCurrent() || StoreIsSilent());
  for (Rank& rank : ranks_) {
    RankProcess& process = *rank.process;
    if (!process.told_to_stop() && (stopping_ || process.leader_exited() ||
                                    (stop_waiting && IsWaiting(rank)))) {
      process.TellToStop(SIGTERM, options_.grace);
    }
    process.AdvanceStopping();
  }
  if (poll_groups_at_.Expired()) PollGroups();
  ranks_.remove_if(
      [](const Rank& rank) { return rank.process->ended() && !rank.exit; });
}

void LocalJob::PollGroups() {
  std::set<pid_t> groups;
  for (const Rank& rank : ranks_) {
    if (rank.process->leader_exited() && !rank.process->ended()) {
      groups.insert(rank.process->pid());
    }
  }
  const std::set<pid_t> ended = EndedUnixGroups(groups);
  for (Rank& rank : ranks_) {
    RankProcess& process = *rank.process;
    if (!process.ended() && ended.contains(process.pid())) process.End();
  }
  poll_groups_at_ =
      ended == groups ? Deadline::Never() : Deadline::After(kGroupPollInterval);
}

void LocalJob::SignalAll(int number) const {
  for (const Rank& rank : ranks_) rank.process->Signal(number);
}

void LocalJob::Interrupt(int number, absl::Duration grace) {
  if (interrupted_by_ == 0) interrupted_by_ = number;
  stopping_ = true;
  for (Rank& rank : ranks_) rank.process->TellToStop(number, grace);
}

bool LocalJob::IsLeftOut(const Rank& rank) const {
  const auto key = view_.member_keys.find(rank.role.member_key);
  return key != view_.member_keys.end() && key->second == kMemberIsOut;
}

bool LocalJob::HasLiveMembers() const {
  return std::ranges::any_of(ranks_, [this](const Rank& rank) {
    return IsMember(rank) && !rank.process->leader_exited();
  });
}

bool LocalJob::HasMembers() const {
  // A pending exit may yet turn out to be a success, or get an ordinary rank as
  // its replacement.
  return std::ranges::any_of(ranks_, [this](const Rank& rank) {
    return IsMember(rank) && (rank.exit || !rank.process->leader_exited());
  });
}

bool LocalJob::OtherNodesHaveMembers() const {
  // A node that reports no members may have had a process admitted since. So
  // while any is active, wait for the heartbeat timeout, and give it time to
  // report after the last exit here.
  const bool timed_out =
      view_.members_are_silent &&
      since_last_exit_.Elapsed() > *options_.heartbeat_timeout / 5;
  return !timed_out &&
         std::ranges::any_of(view_.record.nodes, [this](const Node& node) {
           return node.id != node_.id && node.is_active();
         });
}

SyncRequest LocalJob::MakeRequest() const {
  SyncRequest request = {.report = report_, .exits = exits_};
  if (interrupted_by_ != 0) {
    request.report.state = NodeState::kInterrupted;
  } else if (HasEnded()) {
    request.report.state = NodeState::kEnded;
  } else if (!HasMembers()) {
    request.report.state = NodeState::kWaiting;
  }
  if (options_.replace == 0) return request;
  for (const Rank& rank : ranks_) {
    request.member_keys.insert(rank.role.member_key);
  }
  return request;
}

LaunchRecord LocalJob::CurrentRecord() const {
  LaunchRecord record = view_.record;
  record.Apply(node_.id, MakeRequest().report);
  return record;
}

std::string LocalJob::DescribeExit(const Rank& rank, ExitStatus status,
                                   bool with_host) const {
  return absl::StrFormat(
      "rank %d (pid %d)%s %s%s", node_.first_rank + rank.role.local_rank,
      rank.process->pid(), with_host ? " on " + node_.host : "",
      IsLeftOut(rank) ? "was left out by the job and " : "", status.Describe());
}

std::string LocalJob::Summary() const {
  const LaunchRecord record = CurrentRecord();
  // The launcher's own interruption needs no more than its error.
  if (record.first_failure && record.first_failure->whole_node &&
      record.first_failure->node_id == node_.id) {
    return "";
  }
  return Summarize(record, view_.suspects,
                   /*show_replaced=*/options_.replace > 0);
}

absl::Status LocalJob::Result() const {
  TANDEM_RETURN_IF_ERROR(start_error_);
  const std::optional<Failure> fatal = CurrentRecord().fatal_failure;
  // Another launcher has stopped the job.
  if (fatal && fatal != report_.fatal_failure) {
    return WithExitCode(
        Unavailable("%s; stopped the other ranks", fatal->description),
        fatal->exit_code);
  }
  TANDEM_RETURN_IF_ERROR(admission_error_);
  if (losses_.empty() ||
      (options_.keep_going && std::ssize(losses_) <= options_.max_killed &&
       std::ranges::all_of(losses_, &Loss::is_excusable))) {
    if (interrupted_by_ == 0) return absl::OkStatus();
    return WithExitCode(Cancelled("interrupted by %s; stopped all ranks",
                                  SignalName(interrupted_by_)),
                        128 + interrupted_by_);
  }
  const auto describe = [](std::string* out, const Loss& loss) {
    out->append(loss.description);
  };
  const bool stopped_others =
      stopping_ && std::ssize(losses_) < view_.record.InitialSize();
  return WithExitCode(
      Unavailable("%s%s", absl::StrJoin(losses_, "; ", describe),
                  stopped_others ? "; stopped the other ranks" : ""),
      losses_.front().status.shell_code());
}

}  // namespace tandem::c10d::launcher
