#include "tandem/c10d/launch/rank_process.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "absl/memory/memory.h"
#include "tandem/c10d/launch/output_channel.h"
#include "tandem/core/status.h"

namespace tandem::c10d::launcher {

absl::StatusOr<std::unique_ptr<RankProcess>> RankProcess::Start(
    const LaunchOptions& options, int rank,
    std::map<std::string, std::string> environment, Console& console) {
  auto process = absl::WrapUnique(new RankProcess());
  Process::Options spawn = {.command = options.command,
                            .environment = std::move(environment)};
  OutputChannel output;
  OutputChannel error;
  if (options.prefix_output) {
    const std::string prefix = absl::StrFormat("[rank %d] ", rank);
    TANDEM_ASSIGN_OR_RETURN(
        output, OpenTerminalChannel(static_cast<int>(prefix.size())));
    TANDEM_ASSIGN_OR_RETURN(error, OpenPipeChannel());
    spawn.outputs = {output.writer.get(), error.writer.get()};
    process->relays_.emplace_back(std::move(output.reader), console.output(),
                                  process->tail_, prefix);
    process->relays_.emplace_back(std::move(error.reader), console.error(),
                                  process->tail_, prefix);
  }
  TANDEM_ASSIGN_OR_RETURN(Process leader, Process::Spawn(spawn));
  process->leader_.emplace(std::move(leader));
  return process;
}

Deadline RankProcess::AddToPoll(std::vector<pollfd>& watched) const {
  if (ended_) return Deadline::Never();
  Deadline wake_at = killed_ ? Deadline::Never() : kill_at_;
  for (const LineRelay& relay : relays_) {
    watched.push_back({relay.source_fd(), POLLIN});
    wake_at = std::min(wake_at, relay.pump_at());
  }
  return wake_at;
}

std::optional<ExitStatus> RankProcess::Poll() {
  for (LineRelay& relay : relays_) relay.Pump();
  if (leader_exited_) return std::nullopt;
  const std::optional<ExitStatus> exit = leader_->PeekExitStatus();
  leader_exited_ = exit.has_value();
  return exit;
}

std::string RankProcess::LastOutput() {
  for (LineRelay& relay : relays_) relay.Drain();
  std::string text = tail_.text();
  for (const LineRelay& relay : relays_) {
    if (!relay.unfinished().empty()) text += relay.unfinished() + "\n";
  }
  return text;
}

void RankProcess::TellToStop(int number, absl::Duration grace) {
  told_to_stop_ = true;
  Signal(number);
  Signal(SIGCONT);
  kill_at_ = std::min(kill_at_, Deadline::After(grace));
}

void RankProcess::AdvanceStopping() {
  if (ended_) return;
  if (!killed_ && kill_at_.Expired()) {
    killed_ = true;
    Signal(SIGKILL);
  }
  if (killed_ && leader_exited_) End();
}

void RankProcess::End() {
  ended_ = true;
  leader_->Wait(Deadline::Never());
  for (LineRelay& relay : relays_) relay.Finish();
}

}  // namespace tandem::c10d::launcher
