// Starting, signalling and waiting for processes.

#ifndef TANDEM_CORE_OS_PROCESS_H_
#define TANDEM_CORE_OS_PROCESS_H_

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/core/deadline.h"
#include "tandem/core/os/fd.h"

namespace tandem {

// How a process ended.
struct ExitStatus {
  bool ok() const { return signal == 0 && code == 0; }

  // Returns the status as a shell reports it: the exit code, or 128 plus the
  // signal.
  int shell_code() const { return signal == 0 ? code : 128 + signal; }

  // Returns text like "exited with code 3" or "was killed by SIGKILL".
  std::string Describe() const;

  int code = 0;
  int signal = 0;  // The signal that killed the process, or 0 if it exited.
};

// Returns a name like "SIGTERM".
std::string SignalName(int signal);

// Returns whether the process `pid` has exited, whether or not it has been
// reaped. It need not be a child of this one. Without /proc, only a process
// that has been reaped is seen to have ended.
bool HasEnded(pid_t pid);

// Returns whether the process `pid` is stopped, by a signal or a debugger.
// Returns false without /proc.
bool IsStopped(pid_t pid);

// Returns the path of the running program.
absl::StatusOr<std::string> ThisProgram();

// Owns a child process. The child leads a Unix process group of its own, and
// its standard input is /dev/null.
//
// The child is killed when this object is destroyed or the thread that spawned
// it ends, after `kill -9` too. Its own children end with it, unless they have
// left its group or this process was killed outright.
//
// Move-only and thread-compatible.
class Process {
 public:
  struct Options {
    // The program, looked up on PATH if it has no slash, and its arguments.
    std::vector<std::string> command;
    // Variables to set on top of this process's environment.
    std::map<std::string, std::string> environment;
    // Descriptors to become the child's 1, 2, 3 and so on. Without them, the
    // child shares this process's standard output and error.
    std::vector<int> outputs;
  };

  // Starts the child. Fails if the program cannot be executed.
  static absl::StatusOr<Process> Spawn(const Options& options);

  Process(Process&& other) noexcept
      : pid_(std::exchange(other.pid_, 0)), exit_status_(other.exit_status_) {}
  Process& operator=(Process&&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }

  // Sends `signal` to the child's whole process group. Does nothing once Wait
  // has seen the child end.
  void Signal(int signal) const;

  // Sends SIGSTOP, and blocks until the child has stopped or ended.
  void Stop() const;

  // Returns how the child ended, or nullopt if it is still running. Unlike Wait
  // this leaves the child a zombie, so its pid and its group's id stay
  // reserved.
  std::optional<ExitStatus> PeekExitStatus() const;

  // Blocks until the child ends, kills what is left of its group, and returns
  // how the child ended. Returns nullopt if it still runs at `deadline`.
  std::optional<ExitStatus> Wait(Deadline deadline);

 private:
  explicit Process(pid_t pid) : pid_(pid) {}

  pid_t pid_;  // 0 once this object has been moved from.
  // Set once the child has been reaped.
  std::optional<ExitStatus> exit_status_;
};

}  // namespace tandem

#endif  // TANDEM_CORE_OS_PROCESS_H_
