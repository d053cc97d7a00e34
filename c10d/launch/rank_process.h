#ifndef TANDEM_C10D_LAUNCH_RANK_PROCESS_H_
#define TANDEM_C10D_LAUNCH_RANK_PROCESS_H_

#include <poll.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/c10d/launch.h"
#include "tandem/c10d/launch/console.h"
#include "tandem/c10d/launch/line_relay.h"
#include "tandem/core/os/process.h"

namespace tandem::c10d::launcher {

// The processes of one rank, and the relays of their output.
//
// A rank is a Unix process group. Its leader is the process that the launcher
// starts, and the leader's exit status is the rank's result. A rank is told to
// stop when the job is stopped or its leader exits, which starts its grace
// period; when that is over, the group is killed. The rank has ended once its
// leader has exited, and its group is either empty or killed. Only then is the
// leader reaped, so the group's id stays reserved while signals may go to it.
//
// Thread-compatible. The leader dies with the thread that calls Start.
class RankProcess {
 public:
  // Starts the leader of the global rank `rank`. `console` must outlive it.
  static absl::StatusOr<std::unique_ptr<RankProcess>> Start(
      const LaunchOptions& options, int rank,
      std::map<std::string, std::string> environment, Console& console);

  pid_t pid() const { return leader_->pid(); }
  bool leader_exited() const { return leader_exited_; }
  bool told_to_stop() const { return told_to_stop_; }
  bool ended() const { return ended_; }

  // Appends the descriptors to poll, and returns when Poll and AdvanceStopping
  // must be called even if none is ready.
  Deadline AddToPoll(std::vector<pollfd>& watched) const;

  // Relays the output that the rank has produced. Returns how the leader ended,
  // from the first call that finds it so.
  std::optional<ExitStatus> Poll();

  // Relays all that the rank has written, and returns the end of it.
  std::string LastOutput();

  void Signal(int number) const { leader_->Signal(number); }

  // Sends signal `number` to the group, resumes any member that is suspended so
  // that it can act on it, and gives it at most `grace` to end.
  void TellToStop(int number, absl::Duration grace);

  // Kills the group if its grace period is over.
  void AdvanceStopping();

  // Reaps the leader, which has exited, and relays the last of the output.
  void End();

 private:
  RankProcess() = default;

  OutputTail tail_;
  // For its stdout and stderr, or empty if its output is not prefixed.
  std::vector<LineRelay> relays_;
  std::optional<Process> leader_;
  bool leader_exited_ = false;
  bool told_to_stop_ = false;
  bool killed_ = false;
  bool ended_ = false;
  Deadline kill_at_ = Deadline::Never();  // The end of its grace period.
};

}  // namespace tandem::c10d::launcher

#endif  // TANDEM_C10D_LAUNCH_RANK_PROCESS_H_
