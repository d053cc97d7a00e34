#include "tandem/tests/harness/process/command.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <utility>

#include "absl/strings/numbers.h"
#include "tandem/tests/harness/process/failure_log.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {

Command::Command(std::vector<std::string> command,
                 std::map<std::string, std::string> environment) {
  std::array<int, 2> ends;
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw std::system_error(errno, std::generic_category(), "pipe");
  }
  pipe_ = Fd(ends[0]);
  const Fd writer(ends[1]);
  process_.emplace(Process::Spawn({std::move(command),
                                   std::move(environment),
                                   {writer.get(), writer.get()}})
                       .value());
}

Command::~Command() { ShowIfTestFails("output of the command", output_); }

std::map<pid_t, Fd> Command::Children() const {
  std::map<pid_t, Fd> children;
  const std::string parent_line = "PPid:\t" + std::to_string(process_->pid());
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(entry.path().filename().string(), &pid)) continue;
    std::ifstream status(entry.path() / "status");
    for (std::string line; std::getline(status, line);) {
      if (line == parent_line) {
        children[pid] = Fd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
      }
    }
  }
  return children;
}

bool Command::ReadUntil(std::string_view text) {
  while (output_.find(text) == std::string::npos) {
    if (!ReadMore()) return false;
  }
  return true;
}

Command::Ending Command::Finish() {
  while (ReadMore()) {
  }
  const std::optional<ExitStatus> exit =
      ended_ ? process_->Wait(Deadline::After(kPatience)) : std::nullopt;
  return {exit ? exit->shell_code() : -1, output_};
}

bool Command::ReadMore() {
  if (!AwaitReady(pipe_.get(), POLLIN, Deadline::After(kPatience)).ok()) {
    return false;
  }
  std::array<char, 4096> buffer;
  const ssize_t count =
      TEMP_FAILURE_RETRY(read(pipe_.get(), buffer.data(), buffer.size()));
  ended_ = count <= 0;
  if (!ended_) output_.append(buffer.data(), count);
  return !ended_;
}

}  // namespace tandem::test
