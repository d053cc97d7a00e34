#include "tandem/c10d/launch/output_channel.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <optional>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// Returns the window size that OpenTerminalChannel describes.
winsize WindowBesidePrefix(int prefix_width) {
  winsize window = {};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) != 0 || window.ws_row == 0 ||
      window.ws_col <= prefix_width) {
    return {.ws_row = 24, .ws_col = 80};
  }
  window.ws_col -= prefix_width;
  return window;
}

// Opens a pseudo-terminal in raw mode. Returns nullopt if any step fails, as
// when there is no /dev/pts or all its terminals are in use.
std::optional<OutputChannel> OpenRawTerminal(const winsize& window) {
  constexpr int kFlags = O_NOCTTY | O_CLOEXEC;
  Fd reader(posix_openpt(O_RDWR | O_NONBLOCK | kFlags));
  std::array<char, 64> path;
  if (!reader.is_open() || unlockpt(reader.get()) != 0 ||
      ptsname_r(reader.get(), path.data(), path.size()) != 0) {
    return std::nullopt;
  }
  // Write-only, so that a program that asks its terminal a question gets an
  // error, and does not wait for an answer that never comes.
  Fd writer(open(path.data(), O_WRONLY | kFlags));
  termios mode = {};
  if (!writer.is_open() || tcgetattr(writer.get(), &mode) != 0) {
    return std::nullopt;
  }
  cfmakeraw(&mode);
  if (tcsetattr(writer.get(), TCSANOW, &mode) != 0) return std::nullopt;
  ioctl(writer.get(), TIOCSWINSZ, &window);
  return OutputChannel{std::move(reader), std::move(writer)};
}

}  // namespace

absl::StatusOr<OutputChannel> OpenPipeChannel() {
  std::array<int, 2> ends;
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return SystemError("pipe");
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return OutputChannel{Fd(ends[0]), Fd(ends[1])};
}

absl::StatusOr<OutputChannel> OpenTerminalChannel(int prefix_width) {
  std::optional<OutputChannel> terminal =
      OpenRawTerminal(WindowBesidePrefix(prefix_width));
  if (!terminal) return OpenPipeChannel();
  return *std::move(terminal);
}

std::map<std::string, std::string> TerminalChannelEnvironment() {
  std::map<std::string, std::string> variables = {{"PAGER", "cat"},
                                                  {"GIT_PAGER", "cat"}};
  const bool colours_wanted = isatty(STDOUT_FILENO) != 0 ||
                              std::getenv("FORCE_COLOR") != nullptr ||
                              std::getenv("CLICOLOR_FORCE") != nullptr;
  if (!colours_wanted) variables.insert({{"TERM", "dumb"}, {"NO_COLOR", "1"}});
  return variables;
}

}  // namespace tandem::c10d
