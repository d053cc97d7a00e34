#ifndef TANDEM_C10D_LAUNCH_CONSOLE_H_
#define TANDEM_C10D_LAUNCH_CONSOLE_H_

#include <poll.h>
#include <unistd.h>

#include <array>
#include <string_view>
#include <vector>

#include "tandem/c10d/launch/line_relay.h"

namespace tandem::c10d::launcher {

// The launcher's standard output and error, which its own messages share with
// the ranks' output. Nothing here blocks. Thread-compatible.
class Console {
 public:
  Console();

  OutputBuffer& output() { return buffers_[0]; }
  OutputBuffer& error() { return buffers_[is_shared_ ? 0 : 1]; }

  // Queues each line of `text` for standard error, after the program's name.
  void Print(std::string_view text);

  bool HasOutputLeft() const;

  // Appends the descriptors that must become writable for Flush to go on.
  void AddToPoll(std::vector<pollfd>& watched) const;

  void Flush();

 private:
  std::array<OutputBuffer, 2> buffers_ = {OutputBuffer(STDOUT_FILENO),
                                          OutputBuffer(STDERR_FILENO)};
  // Whether both streams go through buffers_[0], so that their lines cannot mix
  // in the place that they share.
  const bool is_shared_;
  const int writer_;  // Print's number in error().
};

}  // namespace tandem::c10d::launcher

#endif  // TANDEM_C10D_LAUNCH_CONSOLE_H_
