#include "tandem/c10d/launch/console.h"

#include <sys/stat.h>

#include <cerrno>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace tandem::c10d::launcher {
namespace {

// Returns whether standard output and error are the same terminal, pipe or
// file.
bool OutputsAreShared() {
  struct stat output = {};
  struct stat error = {};
  return fstat(STDOUT_FILENO, &output) == 0 &&
         fstat(STDERR_FILENO, &error) == 0 && output.st_dev == error.st_dev &&
         output.st_ino == error.st_ino;
}

}  // namespace

Console::Console()
    : is_shared_(OutputsAreShared()), writer_(error().AddWriter()) {}

void Console::Print(std::string_view text) {
  for (const auto& line :
       absl::StrSplit(std::string(text), '\n', absl::SkipEmpty())) {
    error().Append(
        writer_,
        absl::StrFormat("%s: %s\n", program_invocation_short_name, line));
  }
}

bool Console::HasOutputLeft() const {
  return buffers_[0].blocked_fd() >= 0 || buffers_[1].blocked_fd() >= 0;
}

void Console::AddToPoll(std::vector<pollfd>& watched) const {
  for (const OutputBuffer& buffer : buffers_) {
    watched.push_back({buffer.blocked_fd(), POLLOUT});
  }
}

void Console::Flush() {
  for (OutputBuffer& buffer : buffers_) buffer.Flush();
}

}  // namespace tandem::c10d::launcher
