#ifndef TANDEM_CORE_OS_PROCESS_H_
#define TANDEM_CORE_OS_PROCESS_H_

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/core/deadline.h"
#include "tandem/core/os/fd.h"

namespace tandem {

// How a process ended.
struct ExitStatus {
  bool ok() const { return signal == 0 && code == 0; }

  // As a shell reports it: the exit code, or 128 plus the signal.
  int shell_code() const { return signal == 0 ? code : 128 + signal; }

  // As "exited with code 3" or "was killed by SIGKILL".
  std::string Describe() const;

  int code = 0;
  int signal = 0;
};

// As "SIGTERM".
std::string SignalName(int signal);

// Whether any process has exited, reaped or not.
bool HasEnded(pid_t pid);

// The path of the running program.
absl::StatusOr<std::string> ThisProgram();

// A child process, which leads a process group of its own and reads /dev/null.
//
// It is killed when this object or the thread that spawned it ends, after
// `kill -9` too. Its own children end with it, unless they left the group or
// this process was killed outright.
//
// Move-only and thread-compatible.
class Process {
 public:
  struct Options {
    // The program, looked up on PATH if it has no slash, and its arguments.
    std::vector<std::string> command;
    // Set on top of this process's environment.
    std::map<std::string, std::string> environment;
    // Descriptors to become the child's 1, 2, 3 and so on. It otherwise shares
    // this process's output.
    std::vector<int> outputs;
  };

  static absl::StatusOr<Process> Spawn(const Options& options);

  Process(Process&&) noexcept = default;
  Process& operator=(Process&&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }

  // Becomes readable when the process ends.
  int exit_fd() const { return pidfd_.get(); }

  // Signals the whole process group. Does nothing once the process has ended.
  void Signal(int signal) const;

  // Sends SIGSTOP, and returns once the process has stopped or ended.
  void Stop() const;

  // Returns how the process ended, or nothing if it still runs at `deadline`.
  std::optional<ExitStatus> Wait(Deadline deadline);

 private:
  Process(pid_t pid, Fd pidfd) : pid_(pid), pidfd_(std::move(pidfd)) {}

  pid_t pid_;
  Fd pidfd_;
  std::optional<ExitStatus> exit_status_;
};

}  // namespace tandem

#endif  // TANDEM_CORE_OS_PROCESS_H_
