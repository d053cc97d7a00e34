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
    sigaddset(&signals, SIGHUP);  // Unless under nohup.
  }
  return signals;
}

// The ranks of one launch, from their start to the verdict.
class Job {
 public:
  explicit Job(const LaunchOptions& options) : options_(options) {}

  absl::Status StartRank(int index, int port) {
    Process::Options spawn = {
        .command = options_.command,
        .environment =
            EnvironmentFor({index, options_.ranks},
                           {kLoopback, port, /*hosted_by_launcher=*/true})};
    if (std::getenv("OMP_NUM_THREADS") == nullptr) {
      spawn.environment["OMP_NUM_THREADS"] = std::to_string(
          std::max<int64_t>(std::ssize(UsableCores()) / options_.ranks, 1));
    }
    std::vector<LineRelay> relays;
    std::vector<Fd> write_ends;
    for (Outlet& outlet : outlets_) {
      if (!options_.prefix_output) break;
      std::array<int, 2> ends;
      if (pipe2(ends.data(), O_CLOEXEC) != 0) return SystemError("pipe");
      fcntl(ends[0], F_SETFL, O_NONBLOCK);
      relays.emplace_back(Fd(ends[0]), outlet,
                          absl::StrFormat("[rank %d] ", index));
      spawn.outputs.push_back(write_ends.emplace_back(ends[1]).get());
    }
    TANDEM_ASSIGN_OR_RETURN(Process process, Process::Spawn(spawn));
    ranks_.push_back({index, std::move(process), std::move(relays)});
    return absl::OkStatus();
  }

  absl::Status Supervise(const Fd& signals) {
    while (HasWork()) {
      std::vector<pollfd> watched = {{signals.get(), POLLIN}};
      for (const Rank& rank : ranks_) {
        if (rank.running) watched.push_back({rank.process.exit_fd(), POLLIN});
        for (const LineRelay& relay : rank.relays) {
          watched.push_back({relay.source_fd(), POLLIN});
        }
      }
      for (const Outlet& outlet : outlets_) {
        watched.push_back({outlet.blocked_fd(), POLLOUT});
      }
      poll(watched.data(), watched.size(), kill_at_.RemainingPollMillis());

      for (Rank& rank : ranks_) Tend(rank);
      for (Outlet& outlet : outlets_) outlet.Flush();
      signalfd_siginfo received;
      while (read(signals.get(), &received, sizeof(received)) > 0) {
        OnSignal(static_cast<int>(received.ssi_signo));
      }
      if (!failures_.empty() && !options_.keep_going && !stopping_) {
        StopAll(SIGTERM);
      }
      if (kill_at_.Expired()) KillAll();
    }
    return Verdict();
  }

 private:
  struct Rank {
    int index;
    Process process;
    std::vector<LineRelay> relays;
    bool running = true;
  };

  struct Failure {
    const Rank* rank;
    ExitStatus exit;
  };

  bool HasWork() const {
    const bool has_output =
        outlets_[0].blocked_fd() >= 0 || outlets_[1].blocked_fd() >= 0;
    return (has_output && !drop_output_) ||
           std::any_of(ranks_.begin(), ranks_.end(),
                       [](const Rank& rank) { return rank.running; });
  }

  void Tend(Rank& rank) {
    if (!rank.running) return;
    for (LineRelay& relay : rank.relays) relay.Pump();
    const std::optional<ExitStatus> exit =
        rank.process.Wait(Deadline::After(absl::ZeroDuration()));
    if (!exit) return;
    rank.running = false;
    for (LineRelay& relay : rank.relays) relay.Finish();
    // How a rank ends after it was told to stop is no news.
    if (!exit->ok() && !stopping_) failures_.push_back({&rank, *exit});
  }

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
      KillAll();  // The user insists.
    }
  }

  void SignalAll(int number) const {
    for (const Rank& rank : ranks_) rank.process.Signal(number);
  }

  void StopAll(int number) {
    stopping_ = true;
    SignalAll(number);
    SignalAll(SIGCONT);
    kill_at_ = std::min(kill_at_, Deadline::After(options_.grace));
  }

  void KillAll() {
    SignalAll(SIGKILL);
    kill_at_ = Deadline::Never();
    drop_output_ = interrupted_by_ != 0;
  }

  absl::Status Verdict() {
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
    // Of ranks found dead together, one that was killed is the likelier cause.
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
  std::array<Outlet, 2> outlets_ = {Outlet(STDOUT_FILENO),
                                    Outlet(STDERR_FILENO)};
  bool drop_output_ = false;  // Rather than wait for a stalled reader.
  std::vector<Rank> ranks_;
  std::vector<Failure> failures_;  // In the order found.
  bool stopping_ = false;
  int interrupted_by_ = 0;
  Deadline kill_at_ = Deadline::Never();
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
  Job job(options);
  for (int rank = 0; rank < options.ranks; ++rank) {
    TANDEM_RETURN_IF_ERROR(job.StartRank(rank, server->port()));
  }
  return job.Supervise(signals);
}

}  // namespace tandem::c10d
