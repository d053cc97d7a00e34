#include "tandem/core/os/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstring>
#include <string_view>

#include "tandem/core/fork/fork.h"
#include "tandem/core/status.h"

namespace tandem {
namespace {

// Returns this process's environment with `overrides` applied, as "NAME=value"
// strings.
std::vector<std::string> MergeEnvironment(
    const std::map<std::string, std::string>& overrides) {
  std::vector<std::string> merged;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (!overrides.contains(std::string(text.substr(0, text.find('='))))) {
      merged.emplace_back(text);
    }
  }
  for (const auto& [name, value] : overrides) {
    merged.push_back(absl::StrFormat("%s=%s", name, value));
  }
  return merged;
}

// Returns pointers into `strings` followed by null, the form that exec takes.
std::vector<char*> NullTerminated(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) {
    pointers.push_back(const_cast<char*>(text.c_str()));
  }
  pointers.push_back(nullptr);
  return pointers;
}

// Sets up the forked child and executes the program. `descriptors` become 0, 1,
// 2 and so on. On failure, writes errno to `error_pipe` and exits.
//
// This runs between fork and exec, so it may make only async-signal-safe calls.
[[noreturn]] void ExecInChild(pid_t parent, std::vector<int>& descriptors,
                              int error_pipe, char* const* argv,
                              char* const* envp) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // If the parent died before the prctl, that signal will never come.
  if (getppid() != parent) _exit(127);

  // An ignored signal would stay ignored in the program. Only SIGHUP should, so
  // that nohup covers the child too.
  for (int number = 1; number < NSIG; ++number) {
    if (number != SIGHUP) signal(number, SIG_DFL);
  }
  // The child is outside the terminal's foreground group, so writing to the
  // terminal could otherwise stop it.
  signal(SIGTTOU, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);

  // Move every source out of the way first, since one may be another's target.
  const int count = static_cast<int>(descriptors.size());
  error_pipe = fcntl(error_pipe, F_DUPFD_CLOEXEC, count);
  for (int& fd : descriptors) fd = fcntl(fd, F_DUPFD_CLOEXEC, count);
  bool ready = true;
  for (int target = 0; target < count; ++target) {
    ready = ready && descriptors[target] >= 0 &&
            dup2(descriptors[target], target) >= 0;
  }
  if (ready) execvpe(argv[0], argv, envp);
  const int error = errno;
  [[maybe_unused]] const ssize_t written =
      write(error_pipe, &error, sizeof(error));
  _exit(127);
}

int OpenPidFd(pid_t pid) {
  return static_cast<int>(syscall(SYS_pidfd_open, pid, 0));
}

// Kills the process group of the child `pid`, waits for the child, and returns
// how it ended.
ExitStatus Reap(pid_t pid) {
  // The pid cannot be reused until the child is reaped, so this cannot reach an
  // unrelated group.
  kill(-pid, SIGKILL);
  int status = 0;
  if (TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) < 0) return {.code = 255};
  if (WIFSIGNALED(status)) return {.signal = WTERMSIG(status)};
  return {.code = WEXITSTATUS(status)};
}

}  // namespace

std::string ExitStatus::Describe() const {
  return signal == 0 ? absl::StrFormat("exited with code %d", code)
                     : absl::StrFormat("was killed by %s", SignalName(signal));
}

std::string SignalName(int signal) {
  const char* name = sigabbrev_np(signal);
  return name != nullptr ? absl::StrFormat("SIG%s", name)
                         : absl::StrFormat("signal %d", signal);
}

bool HasEnded(pid_t pid) {
  const Fd process(OpenPidFd(pid));
  if (!process.is_open()) return errno == ESRCH;
  return AwaitReady(process.get(), POLLIN,
                    Deadline::After(absl::ZeroDuration()))
      .ok();
}

absl::StatusOr<std::string> ThisProgram() {
  std::array<char, PATH_MAX> path;
  const ssize_t length = readlink("/proc/self/exe", path.data(), path.size());
  if (length < 0) return SystemError("cannot read /proc/self/exe");
  return std::string(path.data(), length);
}

absl::StatusOr<Process> Process::Spawn(const Options& options) {
  if (options.command.empty()) return InvalidArgument("no program was given");
  const std::vector<std::string> environment =
      MergeEnvironment(options.environment);
  const std::vector<char*> argv = NullTerminated(options.command);
  const std::vector<char*> envp = NullTerminated(environment);
  TANDEM_ASSIGN_OR_RETURN(
      const Fd input,
      Fd::FromCall(open("/dev/null", O_RDONLY | O_CLOEXEC), "/dev/null"));
  std::vector<int> descriptors = options.outputs;
  descriptors.insert(descriptors.begin(), input.get());

  std::array<int, 2> ends;
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return SystemError("pipe");
  const Fd error_pipe(ends[0]);
  Fd child_error_pipe(ends[1]);
  const pid_t parent = getpid();
  const pid_t pid = ForkToExec();
  if (pid < 0) return SystemError("fork");
  if (pid == 0) {
    ExecInChild(parent, descriptors, child_error_pipe.get(), argv.data(),
                envp.data());
  }
  child_error_pipe = Fd();

  // A successful exec closes the pipe with nothing written.
  int error = 0;
  if (TEMP_FAILURE_RETRY(read(error_pipe.get(), &error, sizeof(error))) > 0) {
    Reap(pid);
    return SystemError(absl::StrFormat("cannot run %s", options.command[0]),
                       error);
  }
  auto pidfd = Fd::FromCall(OpenPidFd(pid), "pidfd_open");
  if (!pidfd.ok()) {
    Reap(pid);
    return pidfd.status();
  }
  return Process(pid, *std::move(pidfd));
}

Process::~Process() {
  if (!pidfd_.is_open() || exit_status_) return;
  Signal(SIGKILL);
  Reap(pid_);
}

void Process::Signal(int signal) const {
  if (exit_status_) return;
  // A child that has moved to another group needs a signal of its own.
  if (getpgid(pid_) != pid_) kill(pid_, signal);
  kill(-pid_, signal);
}

void Process::Stop() const {
  if (exit_status_) return;
  Signal(SIGSTOP);
  siginfo_t info;
  TEMP_FAILURE_RETRY(waitid(P_PID, pid_, &info, WSTOPPED | WEXITED | WNOWAIT));
}

std::optional<ExitStatus> Process::Wait(Deadline deadline) {
  if (!exit_status_ && AwaitReady(pidfd_.get(), POLLIN, deadline).ok()) {
    exit_status_ = Reap(pid_);
  }
  return exit_status_;
}

}  // namespace tandem
