// The launch program, Tandem's counterpart of torchrun on one host. It hosts a
// store, and starts copies of a program as the ranks of a job. This file only
// turns flags into the options of c10d::Launch (c10d/launch.h).

#include <poll.h>
#include <unistd.h>

#include "absl/flags/flag.h"
#include "tandem/c10d/launch.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/program.h"
#include "tandem/core/status.h"

ABSL_FLAG(int, ranks, 2, "How many copies of the program to start.");
ABSL_FLAG(int, port, 0,
          "The store's port on 127.0.0.1. With 0 the kernel chooses.");
ABSL_FLAG(bool, keep_going, false, "Let the other ranks go on when one fails.");
ABSL_FLAG(absl::Duration, grace, tandem::c10d::LaunchOptions().grace,
          "How long ranks have between being told to stop and being killed, as "
          "in 3s or 1m.");

int main(int argc, char** argv) {
  constexpr tandem::ProgramOptions kProgram = {
      .usage =
          "Usage: launch [FLAGS] -- PROGRAM [ARGUMENTS]\n\n"
          "Hosts a store and runs PROGRAM as the ranks of a job on this host.",
      .takes_operands = true};
  return tandem::RunProgram(
      argc, argv, kProgram, [](const tandem::CommandLine& line) {
        if (line.operands.empty()) {
          return tandem::InvalidArgument(
              "name a program after \"--\"; see --help");
        }
        absl::Status status =
            tandem::c10d::Launch({.command = line.operands,
                                  .ranks = absl::GetFlag(FLAGS_ranks),
                                  .port = absl::GetFlag(FLAGS_port),
                                  .keep_going = absl::GetFlag(FLAGS_keep_going),
                                  .grace = absl::GetFlag(FLAGS_grace)});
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
