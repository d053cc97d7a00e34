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

  int ranks = 2;  // At most 1024.

  // The store's port on the loopback address. With 0 the kernel chooses.
  int port = 0;

  // Whether to put "[rank N] " before each line. Otherwise the ranks write
  // straight to this process's output, and can tell if that is a terminal.
  bool prefix_output = true;

  // Whether the other ranks go on when one fails.
  bool keep_going = false;

  // With keep_going, the job succeeds although this many ranks die by a signal.
  int max_killed = 0;

  // How long ranks have between being told to stop and being killed.
  absl::Duration grace = absl::Seconds(3);
};

// Hosts a store, runs the ranks of a job on this host, and waits for them all.
//
// When one fails, the rest are stopped, and the error says which failed and
// how. RunProgram exits with that rank's code. SIGINT, SIGTERM, SIGHUP,
// SIGQUIT and SIGPIPE are forwarded and end the job; SIGUSR1 and SIGUSR2 are
// only forwarded; SIGTSTP suspends it. The ranks die with this process, after
// `kill -9` too.
//
// Call it before starting any thread that does not block those signals.
absl::Status Launch(const LaunchOptions& options);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LAUNCH_H_
