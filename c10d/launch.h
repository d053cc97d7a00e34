// Starts the ranks of a job as processes on this host, as torchrun does.
// //tools/launch is the command line for it.

#ifndef TANDEM_C10D_LAUNCH_H_
#define TANDEM_C10D_LAUNCH_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tandem/c10d/launcher_environment.h"  // IWYU pragma: export

namespace tandem::c10d {

struct LaunchOptions {
  // The program, looked up on PATH if it has no slash, and its arguments.
  std::vector<std::string> command;

  // How many processes to start, from 1 to 1024.
  int ranks = 2;

  // The store's port on the loopback address. With 0 the kernel chooses one.
  int port = 0;

  // Whether to put "[rank N] " before each line of output. Each rank's
  // standard output is then a pseudo-terminal, so that stdio flushes every
  // line. Otherwise the ranks write straight to this process's output.
  bool prefix_output = true;

  // Whether the other ranks keep running when one fails.
  bool keep_going = false;

  // With keep_going, the job still succeeds if at most this many ranks are
  // killed by a signal and no other rank fails.
  int max_killed = 0;

  // How long ranks have between being told to stop and being killed.
  absl::Duration grace = absl::Seconds(3);
};

// Hosts a store, runs the ranks of a job on this host, and waits for them all.
//
// A rank is a Unix process group: signals and the grace period apply to all its
// processes. Its result is that of its first process, whose exit stops the
// rest.
//
// When a rank fails, the others are stopped, unless `keep_going` is set. The
// error says which rank failed and how. It also carries that rank's exit code,
// with which RunProgram (core/program.h) exits.
//
// SIGINT, SIGTERM, SIGHUP, SIGQUIT and SIGPIPE are forwarded to the ranks and
// end the job; SIGUSR1 and SIGUSR2 are only forwarded; SIGTSTP suspends the
// job. Each rank's first process dies with this process, even after `kill -9`.
//
// While it runs, Launch gives SIGCHLD its default action, opens /dev/null on
// any of descriptors 0 to 2 that is closed, and without `prefix_output` makes
// standard output and error blocking. It restores all this before it returns.
//
// Call Launch before starting any thread that does not block those signals.
absl::Status Launch(const LaunchOptions& options);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LAUNCH_H_
