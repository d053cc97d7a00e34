// Implements c10d/launch.h: checks the options, and runs the poll loop.

#include "tandem/c10d/launch.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <memory>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "tandem/c10d/launch/console.h"
#include "tandem/c10d/launch/coordinator.h"
#include "tandem/c10d/launch/inherited_state.h"
#include "tandem/c10d/launch/local_job.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/errors/exit_code.h"
#include "tandem/core/os/host.h"
#include "tandem/core/os/keepalive.h"
#include "tandem/core/os/process.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace launcher {
namespace {

constexpr int kMaxLocalRanks = 1024;
constexpr int kMaxNodes = 1024;
constexpr int kMaxReplacements = 1'000'000;
constexpr char kLoopback[] = "127.0.0.1";

// After an interrupt, how long the reader of the output has to take the rest of
// it once the grace period is over.
constexpr absl::Duration kLastOutputTimeout = absl::Seconds(1);

// Once the ranks have ended, how long the store has to take the node's report.
constexpr absl::Duration kLastReportTimeout = absl::Seconds(2);

// How long the launcher waits for the store, or for an earlier job on it,
// before it says so. Such a wait is usually shorter.
constexpr absl::Duration kAnnounceWaitAfter = absl::Seconds(1);

absl::Status CheckOptions(const LaunchOptions& options) {
  for (const auto& [what, value, min, max] :
       {std::tuple("ranks", options.ranks, 1, kMaxLocalRanks),
        std::tuple("nodes", options.nodes, 1, kMaxNodes),
        std::tuple("replacements", options.replace, 0, kMaxReplacements)}) {
    if (value >= min && value <= max) continue;
    return InvalidArgument("the number of %s must be from %d to %d, not %d",
                           what, min, max, value);
  }
  if (options.grace < absl::ZeroDuration()) {
    return InvalidArgument("the grace period must not be negative, and is %s",
                           absl::FormatDuration(options.grace));
  }
  for (const auto& [what, timeout] :
       {std::pair("meeting", options.meeting_timeout),
        std::pair("heartbeat", *options.heartbeat_timeout)}) {
    if (timeout > absl::ZeroDuration()) continue;
    return InvalidArgument("the %s timeout must be positive, and is %s", what,
                           absl::FormatDuration(timeout));
  }
  if (options.nodes > 1 && options.store.empty()) {
    return InvalidArgument(
        "--nodes=%d needs --store=HOST:PORT, the address of a store_server "
        "that every host can reach",
        options.nodes);
  }
  if (options.port != 0 && !options.store.empty()) {
    return InvalidArgument(
        "--port is for a store that the launcher hosts, so it cannot be given "
        "with --store");
  }
  return absl::OkStatus();
}

// Returns 1.5 times TANDEM_HOST_TIMEOUT, so that the ranks notice a lost host
// before the launchers do. The ranks also report a value that is not valid.
absl::Duration DefaultHeartbeatTimeout() {
  return absl::Seconds(SilentSeconds()) * 1.5;
}

// Parses "HOST:PORT", where an IPv6 address is in brackets.
absl::StatusOr<StoreAddress> ParseStoreAddress(const std::string& text) {
  const size_t colon = text.rfind(':');
  const std::string host = text.substr(0, colon);
  int port = 0;
  if (colon == std::string::npos ||
      (host.find(':') != std::string::npos && !host.ends_with(']')) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port < 1 ||
      port > 65535) {
    return InvalidArgument(
        "--store is \"%s\"; it must be HOST:PORT, as in 10.0.0.1:29500 or "
        "[fd00::1]:29500",
        absl::CHexEscape(text));
  }
  const absl::StatusOr<std::string> normalized = NormalizeHost(host);
  TANDEM_RETURN_IF_ERROR(Annotate(normalized.status(), "--store"));
  return StoreAddress{*normalized, port, /*hosted_by_launcher=*/true};
}

std::string ThisHostName() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// The launcher's poll loop, over the signals, the leaders' exits, the ranks'
// output and the coordinator's views. It runs on the caller's thread.
class Supervisor {
 public:
  // `signals` is a signalfd for the forwarded signals and SIGCHLD.
  // `coordinator` is null if the launcher has no use for the store.
  Supervisor(const LaunchOptions& options, const Fd& signals,
             Coordinator* coordinator)
      : options_(options), signals_(signals), coordinator_(coordinator) {}

  // Waits for the node `self` to get a place in a job, runs its ranks until all
  // have ended and their output is written, and returns the job's result.
  absl::Status Run(const Node& self, const StoreAddress& store) {
    TANDEM_ASSIGN_OR_RETURN(JobView view, AwaitPlace(self));
    job_.emplace(options_, store, self.id, std::move(view), console_);
    job_->Start();
    SendRequest();
    while (!job_->HasEnded()) Step(Deadline::Never());

    const Deadline report_by = Deadline::After(kLastReportTimeout);
    while (coordinator_ != nullptr && !job_->IsReported() &&
           !report_by.Expired()) {
      Step(report_by);
    }
    console_.Print(job_->Summary());
    console_.Flush();
    while (console_.HasOutputLeft() && !drop_output_at_.Expired()) {
      Step(drop_output_at_);
    }
    // The last write may have raised SIGPIPE, which must not stay pending.
    for (const int number : TakeSignals()) OnSignal(number);
    return job_->Result();
  }

 private:
  // Returns the first view in which the job has started.
  absl::StatusOr<JobView> AwaitPlace(const Node& self) {
    if (coordinator_ == nullptr) {
      return JobView{
          .record = {.node_count = 1, .started = true, .nodes = {self}}};
    }
    const Deadline announce_at = Deadline::After(kAnnounceWaitAfter);
    MeetingStage stage = MeetingStage::kStore;
    std::set<MeetingStage> announced;
    while (true) {
      const bool is_overdue = announce_at.Expired();
      if ((is_overdue || stage == MeetingStage::kLaunchers) &&
          !options_.store.empty() && announced.insert(stage).second) {
        console_.Print(DescribeWait(stage));
      }
      AwaitEvent(is_overdue ? Deadline::Never() : announce_at);
      console_.Flush();
      for (const int number : TakeSignals()) OnSignal(number);
      if (interrupted_by_ != 0) {
        return WithExitCode(
            Cancelled("interrupted by %s before the job started",
                      SignalName(interrupted_by_)),
            128 + interrupted_by_);
      }
      std::optional<JobView> view = coordinator_->TakeView();
      if (!view) continue;
      TANDEM_RETURN_IF_ERROR(view->meeting);
      if (view->record.started) return *std::move(view);
      stage = view->stage;
    }
  }

  std::string DescribeWait(MeetingStage stage) const {
    if (stage == MeetingStage::kStore) {
      return absl::StrFormat("waiting up to %s for the store at %s to answer",
                             absl::FormatDuration(options_.meeting_timeout),
                             options_.store);
    }
    if (stage == MeetingStage::kEarlierJob) {
      return absl::StrFormat(
          "the store at %s has an earlier job; waiting until that can be "
          "joined, has ended, or has sent no heartbeat for %s",
          options_.store, absl::FormatDuration(*options_.heartbeat_timeout));
    }
    return absl::StrFormat("waiting for %d launchers to meet at %s",
                           options_.nodes, options_.store);
  }

  // Waits for an event or for `deadline`, and does all that is due.
  void Step(Deadline deadline) {
    AwaitEvent(deadline);
    // Take the signals before polling the ranks, so that a later exit leaves
    // its SIGCHLD for the next wait.
    const std::vector<int> received = TakeSignals();
    job_->PollRanks();
    for (const int number : received) OnSignal(number);
    if (coordinator_ != nullptr) {
      if (auto view = coordinator_->TakeView()) job_->SetView(*std::move(view));
    }
    job_->Advance();
    SendRequest();
    console_.Flush();
  }

  void SendRequest() {
    if (coordinator_ != nullptr) coordinator_->Request(job_->MakeRequest());
  }

  // Blocks until a descriptor or a deadline needs attention.
  void AwaitEvent(Deadline wake_at) const {
    std::vector<pollfd> watched = {{signals_.get(), POLLIN}};
    if (coordinator_ != nullptr) {
      watched.push_back({coordinator_->view_fd(), POLLIN});
    }
    if (job_) wake_at = std::min(wake_at, job_->AddToPoll(watched));
    console_.AddToPoll(watched);
    poll(watched.data(), watched.size(), wake_at.RemainingPollMillis());
  }

  // Returns the signals that the launcher has received, other than SIGCHLD,
  // which only serves to wake it.
  std::vector<int> TakeSignals() const {
    std::vector<int> numbers;
    signalfd_siginfo received;
    while (read(signals_.get(), &received, sizeof(received)) > 0) {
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
    if (job_) job_->SignalAll(number);
  }

  // Stops the job for an interrupt: tells all ranks to stop, and limits the
  // wait for a stalled reader of the output.
  void StopAll(int number, absl::Duration grace) {
    if (job_) job_->Interrupt(number, grace);
    drop_output_at_ =
        std::min(drop_output_at_, Deadline::After(grace + kLastOutputTimeout));
  }

  const LaunchOptions& options_;
  const Fd& signals_;
  Coordinator* const coordinator_;
  Console console_;
  std::optional<LocalJob> job_;  // Set once the launchers have met.
  int interrupted_by_ = 0;       // The signal that ended the job, or 0.
  // When to stop waiting for a stalled reader to take the output.
  Deadline drop_output_at_ = Deadline::Never();
};

// Implements Launch.
absl::Status RunLauncher(LaunchOptions options) {
  if (!options.heartbeat_timeout) {
    options.heartbeat_timeout = DefaultHeartbeatTimeout();
  }
  TANDEM_RETURN_IF_ERROR(CheckOptions(options));
  InheritedState inherited;
  TANDEM_RETURN_IF_ERROR(inherited.OpenStandardDescriptors());
  if (!options.prefix_output) inherited.MakeOutputsBlocking();
  TANDEM_ASSIGN_OR_RETURN(
      const Fd signals, Fd::FromCall(signalfd(-1, &inherited.watched_signals(),
                                              SFD_NONBLOCK | SFD_CLOEXEC),
                                     "signalfd"));

  std::unique_ptr<TcpStoreServer> server;
  StoreAddress store;
  if (options.store.empty()) {
    TANDEM_ASSIGN_OR_RETURN(server,
                            TcpStoreServer::Start(kLoopback, options.port));
    store = {kLoopback, server->port(), /*hosted_by_launcher=*/true};
  } else {
    TANDEM_ASSIGN_OR_RETURN(store, ParseStoreAddress(options.store));
  }
  const Node self = {
      .id = UniqueId(), .host = ThisHostName(), .ranks = options.ranks};
  std::unique_ptr<Coordinator> coordinator;
  if (server == nullptr || options.replace > 0) {
    TANDEM_ASSIGN_OR_RETURN(
        coordinator,
        Coordinator::Start({.store = store,
                            .self = self,
                            .node_count = options.nodes,
                            .may_join_late = options.replace > 0,
                            .meeting_timeout = options.meeting_timeout,
                            .heartbeat_timeout = *options.heartbeat_timeout}));
  }
  return Supervisor(options, signals, coordinator.get()).Run(self, store);
}

}  // namespace
}  // namespace launcher

absl::Status Launch(const LaunchOptions& options) {
  return launcher::RunLauncher(options);
}

}  // namespace tandem::c10d
