// Implements c10d/launch.h.

#include "tandem/c10d/launch.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "tandem/c10d/launch/inherited_state.h"
#include "tandem/c10d/launch/line_relay.h"
#include "tandem/c10d/launch/output_channel.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/c10d/launch/unix_group.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/errors/exit_code.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/os/process.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

constexpr int kMaxLocalRanks = 1024;
constexpr char kLoopback[] = "127.0.0.1";

// How often to check on a Unix process group whose leader has exited. The
// kernel has no notification for the end of a group.
constexpr absl::Duration kGroupPollInterval = absl::Milliseconds(50);

// How often to check for a leader's exit without a SIGCHLD, which another
// thread of the caller's may have taken.
constexpr absl::Duration kExitPollInterval = absl::Milliseconds(250);

// After an interrupt, how long the reader of the output has to take the rest of
// it once the grace period is over.
constexpr absl::Duration kLastOutputTimeout = absl::Seconds(1);

// Returns the environment variables to set for rank `index`. `port` is the
// store's.
std::map<std::string, std::string> RankEnvironment(const LaunchOptions& options,
                                                   int index, int port) {
  std::map<std::string, std::string> variables = EnvironmentFor(
      {index, options.ranks}, {kLoopback, port, /*hosted_by_launcher=*/true});
  // Tandem does not use these variables of torchrun and its like. But if they
  // are left over from an outer job, they must not contradict the ones above.
  const std::map<std::string, int> corrections = {
      {"GROUP_RANK", 0},
      {"NODE_RANK", 0},
      {"GROUP_WORLD_SIZE", 1},
      {"ROLE_RANK", index},
      {"ROLE_WORLD_SIZE", options.ranks}};
  for (const auto& [name, value] : corrections) {
    if (std::getenv(name.c_str()) != nullptr) {
      variables[name] = std::to_string(value);
    }
  }
  // Divide the cores among the ranks, or each would start a thread on every
  // core.
  if (std::getenv("OMP_NUM_THREADS") == nullptr) {
    variables["OMP_NUM_THREADS"] =
        std::to_string(std::max(UsableCoreCount() / options.ranks, 1));
  }
  // Let the nccl groups of one GPU overlap.
  if (std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT") == nullptr) {
    variables.emplace("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
  }
  if (options.prefix_output) variables.merge(TerminalChannelEnvironment());
  return variables;
}

// Returns whether standard output and error are the same terminal, pipe or
// file.
bool OutputsAreShared() {
  struct stat output = {};
  struct stat error = {};
  return fstat(STDOUT_FILENO, &output) == 0 &&
         fstat(STDERR_FILENO, &error) == 0 && output.st_dev == error.st_dev &&
         output.st_ino == error.st_ino;
}

// Starts the processes of one job, relays their output, and decides the job's
// result.
//
// A rank is a Unix process group. Its leader is the process that the launcher
// starts, and the leader's exit status is the rank's result. A rank is told to
// stop when the job is stopped or its leader exits, which starts its grace
// period; when that is over, the group is killed. The rank has ended once its
// leader has exited, and its group is either empty or killed. Only then is the
// leader reaped, so the group's id stays reserved while signals may go to it.
//
// Everything runs on the caller's thread, in one poll loop over the signals,
// the leaders' exits and the ranks' output.
class RankSupervisor {
 public:
  explicit RankSupervisor(const LaunchOptions& options) : options_(options) {}

  // Starts the leader of rank `index`. `port` is the store's.
  absl::Status StartRank(int index, int port) {
    Process::Options spawn = {
        .command = options_.command,
        .environment = RankEnvironment(options_, index, port)};
    std::vector<LineRelay> relays;
    OutputChannel output;
    OutputChannel error;
    if (options_.prefix_output) {
      const std::string prefix = absl::StrFormat("[rank %d] ", index);
      TANDEM_ASSIGN_OR_RETURN(
          output, OpenTerminalChannel(static_cast<int>(prefix.size())));
      TANDEM_ASSIGN_OR_RETURN(error, OpenPipeChannel());
      spawn.outputs = {output.writer.get(), error.writer.get()};
      relays.emplace_back(std::move(output.reader), outputs_[0], prefix);
      relays.emplace_back(std::move(error.reader),
                          outputs_[outputs_are_shared_ ? 0 : 1], prefix);
    }
    TANDEM_ASSIGN_OR_RETURN(Process process, Process::Spawn(spawn));
    ranks_.push_back({index, std::move(process), std::move(relays)});
    return absl::OkStatus();
  }

  // Runs the poll loop until all ranks have ended and their output is written,
  // and returns the job's result. `signals` is a signalfd for the forwarded
  // signals and SIGCHLD.
  absl::Status Supervise(const Fd& signals) {
    while (HasRanksLeft() || (HasOutputLeft() && !drop_output_at_.Expired())) {
      AwaitEvent(signals);
      // Take the signals before polling the ranks, so that a later exit leaves
      // its SIGCHLD for the next wait.
      const std::vector<int> received = TakeSignals(signals);
      for (Rank& rank : ranks_) PollRank(rank);
      for (const int number : received) OnSignal(number);
      if (!failures_.empty() && !options_.keep_going) stopping_ = true;
      for (Rank& rank : ranks_) AdvanceStopping(rank);
      if (poll_groups_at_.Expired()) PollGroups();
      for (OutputBuffer& output : outputs_) output.Flush();
    }
    // The last write may have raised SIGPIPE, which must not stay pending.
    for (const int number : TakeSignals(signals)) OnSignal(number);
    return JobStatus();
  }

 private:
  struct Rank {
    int index;
    Process process;  // The leader.
    // For its stdout and stderr, or empty if its output is not prefixed.
    std::vector<LineRelay> relays;
    bool leader_exited = false;
    bool told_to_stop = false;
    bool killed = false;
    bool ended = false;
    Deadline kill_at = Deadline::Never();  // The end of its grace period.
  };

  // A rank whose leader ended badly before the job was stopped.
  struct Failure {
    const Rank* rank;
    ExitStatus exit;
  };

  bool HasRanksLeft() const {
    return !std::ranges::all_of(ranks_, &Rank::ended);
  }

  bool HasOutputLeft() const {
    return outputs_[0].blocked_fd() >= 0 || outputs_[1].blocked_fd() >= 0;
  }

  // Blocks until a descriptor or a deadline needs attention.
  void AwaitEvent(const Fd& signals) const {
    std::vector<pollfd> watched = {{signals.get(), POLLIN}};
    Deadline wake_at =
        HasRanksLeft()
            ? std::min(poll_groups_at_, Deadline::After(kExitPollInterval))
            : drop_output_at_;
    for (const Rank& rank : ranks_) {
      if (rank.ended) continue;
      if (!rank.killed) wake_at = std::min(wake_at, rank.kill_at);
      for (const LineRelay& relay : rank.relays) {
        watched.push_back({relay.source_fd(), POLLIN});
        wake_at = std::min(wake_at, relay.pump_at());
      }
    }
    for (const OutputBuffer& output : outputs_) {
      watched.push_back({output.blocked_fd(), POLLOUT});
    }
    poll(watched.data(), watched.size(), wake_at.RemainingPollMillis());
  }

  // Relays the output that `rank` has produced, and records its result if its
  // leader has exited.
  void PollRank(Rank& rank) {
    for (LineRelay& relay : rank.relays) relay.Pump();
    if (rank.leader_exited) return;
    const std::optional<ExitStatus> exit = rank.process.PeekExitStatus();
    if (!exit) return;
    rank.leader_exited = true;
    poll_groups_at_ = Deadline::After(absl::ZeroDuration());
    // A rank that ends badly after it was told to stop is not a cause of
    // failure.
    if (!exit->ok() && !stopping_) failures_.push_back({&rank, *exit});
  }

  // Returns the signals that the launcher has received, other than SIGCHLD,
  // which only serves to wake it.
  static std::vector<int> TakeSignals(const Fd& signals) {
    std::vector<int> numbers;
    signalfd_siginfo received;
    while (read(signals.get(), &received, sizeof(received)) > 0) {
      const int number = static_cast<int>(received.ssi_signo);
      if (number != SIGCHLD) numbers.push_back(number);
    }
    return numbers;
  }

  // Handles a signal that the launcher has received, as Launch describes.
  void OnSignal(int number) {
    if (number == SIGUSR1 || number == SIGUSR2) {
      SignalAll(number);
    } else if (number == SIGTSTP) {
      SignalAll(SIGSTOP);
      raise(SIGSTOP);
      SignalAll(SIGCONT);
    } else if (interrupted_by_ == 0) {
      interrupted_by_ = number;
      StopAll(number, options_.grace);
    } else if (number != SIGPIPE && number != SIGHUP) {
      // A second interrupt skips the grace period. SIGPIPE and SIGHUP do not
      // count, since they repeat by themselves once the output is gone.
      StopAll(SIGKILL, absl::ZeroDuration());
    }
  }

  void SignalAll(int number) const {
    for (const Rank& rank : ranks_) rank.process.Signal(number);
  }

  // Stops the job for an interrupt: tells all ranks to stop, and limits the
  // wait for a stalled reader of the output.
  void StopAll(int number, absl::Duration grace) {
    stopping_ = true;
    for (Rank& rank : ranks_) TellToStop(rank, number, grace);
    drop_output_at_ =
        std::min(drop_output_at_, Deadline::After(grace + kLastOutputTimeout));
  }

  // Sends signal `number` to the group of `rank`, resumes any member that is
  // suspended so that it can act on it, and gives it at most `grace` to end.
  static void TellToStop(Rank& rank, int number, absl::Duration grace) {
    rank.told_to_stop = true;
    rank.process.Signal(number);
    rank.process.Signal(SIGCONT);
    rank.kill_at = std::min(rank.kill_at, Deadline::After(grace));
  }

  // Takes those steps in stopping `rank` that are due.
  void AdvanceStopping(Rank& rank) const {
    if (rank.ended) return;
    if (!rank.told_to_stop && (stopping_ || rank.leader_exited)) {
      TellToStop(rank, SIGTERM, options_.grace);
    }
    if (!rank.killed && rank.kill_at.Expired()) {
      rank.killed = true;
      rank.process.Signal(SIGKILL);
    }
    if (rank.killed && rank.leader_exited) EndRank(rank);
  }

  // Ends each rank whose leader has exited and whose group has no live member,
  // and sets the time of the next call.
  void PollGroups() {
    std::set<pid_t> groups;
    for (const Rank& rank : ranks_) {
      if (rank.leader_exited && !rank.ended) groups.insert(rank.process.pid());
    }
    const std::set<pid_t> ended = EndedUnixGroups(groups);
    for (Rank& rank : ranks_) {
      if (!rank.ended && ended.contains(rank.process.pid())) EndRank(rank);
    }
    poll_groups_at_ = ended == groups ? Deadline::Never()
                                      : Deadline::After(kGroupPollInterval);
  }

  // Reaps the leader of `rank`, which has exited, and relays the last of the
  // rank's output.
  static void EndRank(Rank& rank) {
    rank.ended = true;
    rank.process.Wait(Deadline::Never());
    for (LineRelay& relay : rank.relays) relay.Finish();
  }

  // Returns the result of the finished job. An error carries the exit code of
  // the first rank that it names, or 128 plus the signal that interrupted the
  // job.
  absl::Status JobStatus() {
    const auto was_killed = [](const Failure& failure) {
      return failure.exit.signal != 0;
    };
    if (options_.keep_going && std::ssize(failures_) <= options_.max_killed &&
        std::ranges::all_of(failures_, was_killed)) {
      failures_.clear();
    }
    if (failures_.empty()) {
      if (interrupted_by_ == 0) return absl::OkStatus();
      return WithExitCode(Cancelled("interrupted by %s; stopped all ranks",
                                    SignalName(interrupted_by_)),
                          128 + interrupted_by_);
    }
    // Of ranks that were found dead together, one that was killed by a signal
    // is the likelier cause, so name it first.
    if (!options_.keep_going) {
      std::ranges::sort(failures_, {}, [](const Failure& failure) {
        return std::pair(failure.exit.signal == 0, failure.rank->index);
      });
    }
    const auto describe = [](std::string* out, const Failure& failure) {
      absl::StrAppendFormat(out, "rank %d (pid %d) %s", failure.rank->index,
                            failure.rank->process.pid(),
                            failure.exit.Describe());
    };
    const bool stopped_others = stopping_ && failures_.size() < ranks_.size();
    return WithExitCode(
        Unavailable("%s%s", absl::StrJoin(failures_, "; ", describe),
                    stopped_others ? "; stopped the other ranks" : ""),
        failures_.front().exit.shell_code());
  }

  const LaunchOptions& options_;
  std::array<OutputBuffer, 2> outputs_ = {OutputBuffer(STDOUT_FILENO),
                                          OutputBuffer(STDERR_FILENO)};
  // Whether both streams go through outputs_[0], so that their lines cannot mix
  // in the place that they share.
  const bool outputs_are_shared_ = OutputsAreShared();
  std::vector<Rank> ranks_;
  std::vector<Failure> failures_;  // In the order found.
  // Whether a failure or an interrupt is stopping the job.
  bool stopping_ = false;
  int interrupted_by_ = 0;  // The signal that ended the job, or 0.
  Deadline poll_groups_at_ = Deadline::Never();
  // When to stop waiting for a stalled reader to take the output.
  Deadline drop_output_at_ = Deadline::Never();
};

}  // namespace

absl::Status Launch(const LaunchOptions& options) {
  if (options.ranks < 1 || options.ranks > kMaxLocalRanks) {
    return InvalidArgument("the number of ranks must be from 1 to %d, not %d",
                           kMaxLocalRanks, options.ranks);
  }
  if (options.grace < absl::ZeroDuration()) {
    return InvalidArgument("the grace period must not be negative, and is %s",
                           absl::FormatDuration(options.grace));
  }
  InheritedState inherited;
  TANDEM_RETURN_IF_ERROR(inherited.OpenStandardDescriptors());
  if (!options.prefix_output) inherited.MakeOutputsBlocking();
  TANDEM_ASSIGN_OR_RETURN(
      const Fd signals, Fd::FromCall(signalfd(-1, &inherited.watched_signals(),
                                              SFD_NONBLOCK | SFD_CLOEXEC),
                                     "signalfd"));

  TANDEM_ASSIGN_OR_RETURN(const auto server,
                          TcpStoreServer::Start(kLoopback, options.port));
  RankSupervisor supervisor(options);
  for (int rank = 0; rank < options.ranks; ++rank) {
    TANDEM_RETURN_IF_ERROR(supervisor.StartRank(rank, server->port()));
  }
  return supervisor.Supervise(signals);
}

}  // namespace tandem::c10d
