// Carries the output of several processes to one place without mixing their
// lines, and without ever blocking. Both classes are thread-compatible.

#ifndef TANDEM_C10D_LAUNCH_LINE_RELAY_H_
#define TANDEM_C10D_LAUNCH_LINE_RELAY_H_

#include <string>
#include <string_view>
#include <utility>

#include "tandem/core/os/fd.h"

namespace tandem::c10d {

// Text on its way to a descriptor whose reader may be slow.
class Outlet {
 public:
  explicit Outlet(int fd) : fd_(fd) {}

  // What to poll for writing. Negative while there is nothing to write.
  int blocked_fd() const { return queued_.empty() ? -1 : fd_; }

  // Whether its sources should be left to wait.
  bool is_full() const { return queued_.size() >= kMaxQueuedBytes; }

  void Append(std::string_view text) { queued_.append(text); }

  // Writes what the descriptor takes at once. Drops the text if it is broken.
  void Flush();

 private:
  static constexpr size_t kMaxQueuedBytes = size_t{1} << 18;

  int fd_;
  std::string queued_;
};

// Copies a pipe to an Outlet in whole lines, each with a prefix. A line of more
// than 64 KiB is split.
class LineRelay {
 public:
  // `source` is nonblocking.
  LineRelay(Fd source, Outlet& outlet, std::string prefix)
      : source_(std::move(source)),
        outlet_(&outlet),
        prefix_(std::move(prefix)) {}

  // What to poll for reading. Negative while Pump would do nothing.
  int source_fd() const { return outlet_->is_full() ? -1 : source_.get(); }

  // Copies some of what has arrived.
  void Pump() {
    if (source_fd() >= 0) Read();
  }

  // Copies the rest, an unfinished last line too, and closes the pipe.
  void Finish();

 private:
  bool Read();
  void PassLines(bool unfinished_too);

  Fd source_;
  Outlet* outlet_;
  std::string prefix_;
  std::string pending_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LAUNCH_LINE_RELAY_H_
