#include "tandem/core/os/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstring>
#include <sstream>
#include <string_view>

#include "absl/time/clock.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/os/limits.h"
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
  const int moved_pipe = fcntl(error_pipe, F_DUPFD_CLOEXEC, count);
  bool ready = moved_pipe >= 0;
  if (ready) error_pipe = moved_pipe;
  for (int& fd : descriptors) fd = fcntl(fd, F_DUPFD_CLOEXEC, count);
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

// Calls waitid for the end of the child `pid`, with further `flags`. Returns
// how the child ended, or nullopt if WNOHANG found it still running.
std::optional<ExitStatus> WaitForExit(pid_t pid, int flags) {
  siginfo_t info = {};
  // This fails only if something else has reaped the child.
  if (TEMP_FAILURE_RETRY(waitid(P_PID, pid, &info, WEXITED | flags)) != 0) {
    return ExitStatus{.code = 255};
  }
  if (info.si_pid == 0) return std::nullopt;
  if (info.si_code == CLD_EXITED) return ExitStatus{.code = info.si_status};
  return ExitStatus{.signal = info.si_status};
}

// Kills the process group of the child `pid`, waits for the child, and returns
// how it ended.
ExitStatus Reap(pid_t pid) {
  // The pid cannot be reused until the child is reaped, so this cannot reach an
  // unrelated group.
  kill(-pid, SIGKILL);
  return *WaitForExit(pid, 0);
}

// The fields of /proc/PID/stat that tell whether a process runs.
struct ProcessState {
  char letter = '?';  // That of the first thread, as ps shows it.
  int threads = 0;
};

// Returns the state of the process `pid`. Returns the default if there is no
// such process, or if /proc is missing or is that of another pid namespace.
ProcessState ReadProcessState(pid_t pid) {
  std::array<char, 32> self = {};
  if (readlink("/proc/self", self.data(), self.size() - 1) < 0 ||
      std::to_string(getpid()) != self.data()) {
    return {};
  }
  const Fd file(open(absl::StrFormat("/proc/%d/stat", pid).c_str(),
                     O_RDONLY | O_CLOEXEC));
  const std::string text = ReadWholeFile(file.get()).value_or("");
  // The fields follow the program's name, which is in parentheses and may
  // itself contain them. There are 16 between the state and the number of
  // threads.
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  ProcessState state;
  fields >> state.letter;
  std::string skipped;
  for (int i = 0; i < 16; ++i) fields >> skipped;
  fields >> state.threads;
  return state;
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
  if (pid <= 0) return false;
  // The first thread is also a zombie if it has exited ahead of the others.
  const ProcessState state = ReadProcessState(pid);
  if (state.letter == 'Z' || state.letter == 'X') return state.threads <= 1;
  return kill(pid, 0) != 0 && errno == ESRCH;
}

bool IsStopped(pid_t pid) {
  const char letter = ReadProcessState(pid).letter;
  return letter == 'T' || letter == 't';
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
  if (pid < 0 && errno == EAGAIN) {
    return ResourceExhausted("cannot start a process%s",
                             DescribeThreadLimits());
  }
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
  return Process(pid);
}

Process::~Process() {
  if (pid_ == 0 || exit_status_) return;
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

std::optional<ExitStatus> Process::PeekExitStatus() const {
  return exit_status_ ? exit_status_ : WaitForExit(pid_, WNOHANG | WNOWAIT);
}

std::optional<ExitStatus> Process::Wait(Deadline deadline) {
  if (exit_status_) return exit_status_;
  if (deadline == Deadline::Never()) WaitForExit(pid_, WNOWAIT);
  // waitid has no timeout, and a sandbox may forbid pidfd_open, so poll.
  const Stopwatch waited;
  while (!PeekExitStatus()) {
    if (deadline.Expired()) return std::nullopt;
    absl::SleepFor(std::clamp(waited.Elapsed() / 16, absl::Microseconds(100),
                              absl::Milliseconds(10)));
  }
  return exit_status_ = Reap(pid_);
}

}  // namespace tandem
