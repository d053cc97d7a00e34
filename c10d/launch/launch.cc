// Implements c10d/launch.h.

#include "tandem/c10d/launch.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "tandem/c10d/launch/line_relay.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/errors/exit_code.h"
#include "tandem/core/os/process.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d {
namespace {

constexpr int kMaxLocalRanks = 1024;
constexpr char kLoopback[] = "127.0.0.1";

// Returns the signals that the launcher handles and passes on to the ranks.
// SIGHUP is left out if it is being ignored, as under nohup.
sigset_t ForwardedSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number :
       {SIGINT, SIGTERM, SIGQUIT, SIGPIPE, SIGUSR1, SIGUSR2, SIGTSTP}) {
    sigaddset(&signals, number);
  }
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) {
    sigaddset(&signals, SIGHUP);
  }
  return signals;
}

// Starts the processes of one job, relays their output, and decides the job's
// result.
//
// Everything runs on the caller's thread, in one poll loop over the signals,
// the ranks' exits and their output. Stopping the job has two steps: StopAll
// signals the ranks, and KillAll follows when the grace period is over.
class RankSupervisor {
 public:
  explicit RankSupervisor(const LaunchOptions& options) : options_(options) {}

  // Starts the process of rank `index`. `port` is the store's.
  absl::Status StartRank(int index, int port) {
    Process::Options spawn = {
        .command = options_.command,
        .environment =
            EnvironmentFor({index, options_.ranks},
                           {kLoopback, port, /*hosted_by_launcher=*/true})};
    // Divide the cores among the ranks, or each would start a thread on every
    // core.
    if (std::getenv("OMP_NUM_THREADS") == nullptr) {
      spawn.environment["OMP_NUM_THREADS"] = std::to_string(
          std::max<int64_t>(std::ssize(UsableCores()) / options_.ranks, 1));
    }
    std::vector<LineRelay> relays;
    std::vector<Fd> write_ends;
    for (OutputBuffer& output : outputs_) {
      if (!options_.prefix_output) break;
      std::array<int, 2> ends;
      if (pipe2(ends.data(), O_CLOEXEC) != 0) return SystemError("pipe");
      fcntl(ends[0], F_SETFL, O_NONBLOCK);
      relays.emplace_back(Fd(ends[0]), output,
                          absl::StrFormat("[rank %d] ", index));
      spawn.outputs.push_back(write_ends.emplace_back(ends[1]).get());
    }
    TANDEM_ASSIGN_OR_RETURN(Process process, Process::Spawn(spawn));
    ranks_.push_back({index, std::move(process), std::move(relays)});
    return absl::OkStatus();
  }

  // Runs the poll loop until all ranks have exited and their output is written,
  // and returns the job's result. `signals` is a signalfd for
  // ForwardedSignals().
  absl::Status Supervise(const Fd& signals) {
    while (IsActive()) {
      std::vector<pollfd> watched = {{signals.get(), POLLIN}};
      for (const Rank& rank : ranks_) {
        if (rank.running) watched.push_back({rank.process.exit_fd(), POLLIN});
        for (const LineRelay& relay : rank.relays) {
          watched.push_back({relay.source_fd(), POLLIN});
        }
      }
      for (const OutputBuffer& output : outputs_) {
        watched.push_back({output.blocked_fd(), POLLOUT});
      }
      poll(watched.data(), watched.size(), kill_at_.RemainingPollMillis());

      for (Rank& rank : ranks_) PollRank(rank);
      for (OutputBuffer& output : outputs_) output.Flush();
      signalfd_siginfo received;
      while (read(signals.get(), &received, sizeof(received)) > 0) {
        OnSignal(static_cast<int>(received.ssi_signo));
      }
      if (!failures_.empty() && !options_.keep_going && !stopping_) {
        StopAll(SIGTERM);
      }
      if (kill_at_.Expired()) KillAll();
    }
    return JobStatus();
  }

 private:
  struct Rank {
    int index;
    Process process;
    // For its stdout and stderr, or empty if its output is not prefixed.
    std::vector<LineRelay> relays;
    bool running = true;
  };

  // A rank that ended badly before it was told to stop.
  struct Failure {
    const Rank* rank;
    ExitStatus exit;
  };

  // Returns whether a rank is still running, or output is still to be written.
  bool IsActive() const {
    const bool has_output =
        outputs_[0].blocked_fd() >= 0 || outputs_[1].blocked_fd() >= 0;
    return (has_output && !drop_output_) ||
           std::any_of(ranks_.begin(), ranks_.end(),
                       [](const Rank& rank) { return rank.running; });
  }

  // Relays the output that `rank` has produced, and records its exit if it has
  // ended.
  void PollRank(Rank& rank) {
    if (!rank.running) return;
    for (LineRelay& relay : rank.relays) relay.Pump();
    const std::optional<ExitStatus> exit =
        rank.process.Wait(Deadline::After(absl::ZeroDuration()));
    if (!exit) return;
    rank.running = false;
    for (LineRelay& relay : rank.relays) relay.Finish();
    // A rank that ends badly after it was told to stop is not a cause of
    // failure.
    if (!exit->ok() && !stopping_) failures_.push_back({&rank, *exit});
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
      StopAll(number);
    } else {
      KillAll();  // A second interrupt skips the grace period.
    }
  }

  void SignalAll(int number) const {
    for (const Rank& rank : ranks_) rank.process.Signal(number);
  }

  // Sends signal `number` to all ranks, resumes any that are suspended so that
  // they can act on it, and starts the grace period.
  void StopAll(int number) {
    stopping_ = true;
    SignalAll(number);
    SignalAll(SIGCONT);
    kill_at_ = std::min(kill_at_, Deadline::After(options_.grace));
  }

  // Kills all ranks. After an interrupt, it also gives up on unwritten output.
  void KillAll() {
    SignalAll(SIGKILL);
    kill_at_ = Deadline::Never();
    drop_output_ = interrupted_by_ != 0;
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
  // Whether to return without waiting for a stalled reader to take the output.
  bool drop_output_ = false;
  std::vector<Rank> ranks_;
  std::vector<Failure> failures_;  // In the order found.
  bool stopping_ = false;          // Whether StopAll has been called.
  int interrupted_by_ = 0;         // The signal that ended the job, or 0.
  Deadline kill_at_ = Deadline::Never();  // The end of the grace period.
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
  // Block the signals, so that they arrive only through the signalfd.
  const sigset_t forwarded = ForwardedSignals();
  sigset_t previous;
  pthread_sigmask(SIG_BLOCK, &forwarded, &previous);
  const absl::Cleanup restore = [&] {
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  };
  TANDEM_ASSIGN_OR_RETURN(
      const Fd signals,
      Fd::FromCall(signalfd(-1, &forwarded, SFD_NONBLOCK | SFD_CLOEXEC),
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
