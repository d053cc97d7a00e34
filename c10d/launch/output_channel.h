// The pipes and pseudo-terminals through which ranks write to the launcher.

#ifndef TANDEM_C10D_LAUNCH_OUTPUT_CHANNEL_H_
#define TANDEM_C10D_LAUNCH_OUTPUT_CHANNEL_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "tandem/core/os/fd.h"

namespace tandem::c10d {

// The two ends of one output stream of a rank. Both are closed on exec.
struct OutputChannel {
  Fd reader;  // The launcher's end, which is nonblocking.
  Fd writer;  // The rank's end.
};

absl::StatusOr<OutputChannel> OpenPipeChannel();

// Opens a pseudo-terminal, on which stdio flushes each line. It passes bytes on
// unchanged, and is no process's controlling terminal. Its window is that of
// this process's standard output less `prefix_width` columns, or 80 by 24 if
// that has none. Opens a pipe instead if no pseudo-terminal can be had.
absl::StatusOr<OutputChannel> OpenTerminalChannel(int prefix_width);

// Returns the environment variables that tell a program what such a terminal
// cannot do. Nobody can type into a pager, and colours and cursor movements are
// unwanted unless this process's standard output is a terminal too.
std::map<std::string, std::string> TerminalChannelEnvironment();

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LAUNCH_OUTPUT_CHANNEL_H_
