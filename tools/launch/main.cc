// The launch program, Tandem's counterpart of torchrun. It starts copies of a
// program as this host's ranks of a job. This file only turns flags into the
// options of c10d::Launch (c10d/launch.h).

#include <poll.h>
#include <unistd.h>

#include <string>

#include "absl/flags/flag.h"
#include "tandem/c10d/launch.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/program.h"
#include "tandem/core/status.h"

ABSL_FLAG(int, ranks, 2,
          "How many copies of the program to start on this host.");
ABSL_FLAG(int, port, 0,
          "The store's port on 127.0.0.1. With 0 the kernel chooses.");
ABSL_FLAG(bool, keep_going, false, "Let the other ranks go on when one fails.");
ABSL_FLAG(absl::Duration, grace, tandem::c10d::LaunchOptions().grace,
          "How long ranks have between being told to stop and being killed, as "
          "in 3s or 1m.");
ABSL_FLAG(
    int, nodes, 1,
    "How many hosts the job has. Run one launcher on each, with --store.");
ABSL_FLAG(std::string, store, "",
          "The HOST:PORT of a store_server. Without it, the launcher hosts the "
          "store.");
ABSL_FLAG(int, replace, 0,
          "How many failed ranks this launcher replaces with a new process.");
ABSL_FLAG(absl::Duration, meeting_timeout,
          tandem::c10d::LaunchOptions().meeting_timeout,
          "How long to wait for the store and the other launchers.");
ABSL_FLAG(absl::Duration, heartbeat_timeout, absl::ZeroDuration(),
          "How long another launcher may be silent before it counts as lost. "
          "With 0 it is 15s, or 1.5 times TANDEM_HOST_TIMEOUT.");

namespace {

tandem::c10d::LaunchOptions OptionsFromFlags(const tandem::CommandLine& line) {
  tandem::c10d::LaunchOptions options = {
      .command = line.operands,
      .ranks = absl::GetFlag(FLAGS_ranks),
      .port = absl::GetFlag(FLAGS_port),
      .keep_going = absl::GetFlag(FLAGS_keep_going),
      .grace = absl::GetFlag(FLAGS_grace),
      .nodes = absl::GetFlag(FLAGS_nodes),
      .store = absl::GetFlag(FLAGS_store),
      .replace = absl::GetFlag(FLAGS_replace),
      .meeting_timeout = absl::GetFlag(FLAGS_meeting_timeout)};
  if (absl::GetFlag(FLAGS_heartbeat_timeout) != absl::ZeroDuration()) {
    options.heartbeat_timeout = absl::GetFlag(FLAGS_heartbeat_timeout);
  }
  return options;
}

}  // namespace

int main(int argc, char** argv) {
  constexpr tandem::ProgramOptions kProgram = {
      .usage =
          "Usage: launch [FLAGS] -- PROGRAM [ARGUMENTS]\n\n"
          "Runs PROGRAM as this host's ranks of a job.",
      .takes_operands = true};
  return tandem::RunProgram(
      argc, argv, kProgram, [](const tandem::CommandLine& line) {
        if (line.operands.empty()) {
          return tandem::InvalidArgument(
              "name a program after \"--\"; see --help");
        }
        absl::Status status = tandem::c10d::Launch(OptionsFromFlags(line));
        if (!status.ok()) {
          // The ranks' output may have filled a nonblocking standard error,
          // which would then drop the message that RunProgram prints.
          tandem::AwaitReady(STDERR_FILENO, POLLOUT,
                             tandem::Deadline::After(absl::Seconds(10)))
              .IgnoreError();
        }
        return status;
      });
}
