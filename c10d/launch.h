// Starts this host's ranks of a job as processes, as torchrun does.
// //tools/launch is the command line for it, and docs/guides/launching.md is
// the guide.

#ifndef TANDEM_C10D_LAUNCH_H_
#define TANDEM_C10D_LAUNCH_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tandem/c10d/launcher_environment.h"  // IWYU pragma: export

namespace tandem::c10d {

struct LaunchOptions {
  // The program, looked up on PATH if it has no slash, and its arguments.
  std::vector<std::string> command;

  // How many processes to start on this host, from 1 to 1024.
  int ranks = 2;

  // The store's port on the loopback address. With 0 the kernel chooses one.
  // It cannot be given with `store`.
  int port = 0;

  // Whether to put "[rank N] " before each line of output. Each rank's
  // standard output is then a pseudo-terminal, so that stdio flushes every
  // line. Otherwise the ranks write straight to this process's output.
  bool prefix_output = true;

  // Whether the other ranks keep running when one fails.
  bool keep_going = false;

  // With keep_going, the job still succeeds if at most this many ranks are
  // killed by a signal and no other rank fails. With `replace`, that excuses no
  // rank which is killed after another has exited with code 0.
  int max_killed = 0;

  // How long ranks have between being told to stop and being killed.
  absl::Duration grace = absl::Seconds(3);

  // How many launchers the job has, one on each host, from 1 to 1024. More than
  // one needs `store`. They are numbered, with their ranks, as they arrive.
  int nodes = 1;

  // The address of a store server, as "HOST:PORT" or "[IPV6]:PORT". If it is
  // empty, the launcher hosts the store. A store serves one job at a time.
  std::string store;

  // How many failed ranks this launcher replaces with a new process, while the
  // others keep running. If it is above 0 and the job already has its `nodes`,
  // all this launcher's ranks join the running job; one that fails before it is
  // admitted fails only this launcher. A rank that the job has left out is
  // killed and replaced too.
  int replace = 0;

  // How long to wait for the other launchers, and for a store that does not
  // answer, at the start or when a rank is to be replaced.
  absl::Duration meeting_timeout = absl::Minutes(5);

  // How long another launcher may send no heartbeat before it counts as lost.
  // The store has as long to answer once no member is left on this host.
  // The default is 1.5 times TANDEM_HOST_TIMEOUT, or 15 s without that.
  std::optional<absl::Duration> heartbeat_timeout;
};

// Hosts a store or meets the other launchers at `store`, runs this host's ranks
// of the job, and waits for them all.
//
// A rank is a Unix process group: signals and the grace period apply to all its
// processes. Its result is that of its first process, whose exit stops the
// rest.
//
// When a rank fails and is not replaced, the others are stopped on every host,
// unless `keep_going` is set. The error says which rank failed and how. It also
// carries that rank's exit code, with which RunProgram (core/program.h) exits.
// If the job had any failure, replaced or not, Launch ends by printing the
// first one, with its host and its last lines, on standard error. The loss of
// another launcher or of the store does not stop this host's ranks.
//
// SIGINT, SIGTERM, SIGHUP, SIGQUIT and SIGPIPE are forwarded to the ranks and
// end this host's part of the job; SIGUSR1 and SIGUSR2 are only forwarded;
// SIGTSTP suspends the job. Each rank's first process dies with this process,
// even after `kill -9`.
//
// While it runs, Launch gives SIGCHLD its default action, opens /dev/null on
// any of descriptors 0 to 2 that is closed, and without `prefix_output` makes
// standard output and error blocking. It restores all this before it returns.
//
// Call Launch before starting any thread that does not block those signals.
absl::Status Launch(const LaunchOptions& options);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LAUNCH_H_
