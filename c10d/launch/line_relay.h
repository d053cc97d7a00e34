// Merges the output of several processes without mixing their lines, and
// without ever blocking. Each process's pipe has a LineRelay, and the relays
// share an OutputBuffer for each destination. The caller polls their
// descriptors. Both classes are thread-compatible.

#ifndef TANDEM_C10D_LAUNCH_LINE_RELAY_H_
#define TANDEM_C10D_LAUNCH_LINE_RELAY_H_

#include <string>
#include <string_view>
#include <utility>

#include "tandem/core/os/fd.h"

namespace tandem::c10d {

// Queues text for a descriptor whose reader may be slow. It does not own the
// descriptor.
class OutputBuffer {
 public:
  explicit OutputBuffer(int fd) : fd_(fd) {}

  // Returns the descriptor to poll for writing, or -1 if nothing is queued.
  int blocked_fd() const { return queued_.empty() ? -1 : fd_; }

  // Returns whether so much is queued that the relays should stop reading. The
  // processes then block on their pipes.
  bool is_full() const { return queued_.size() >= kMaxQueuedBytes; }

  void Append(std::string_view text) { queued_.append(text); }

  // Writes as much as the descriptor takes without blocking. If a write fails,
  // it drops all queued text.
  void Flush();

 private:
  static constexpr size_t kMaxQueuedBytes = size_t{1} << 18;

  int fd_;
  std::string queued_;
};

// Copies a pipe to an OutputBuffer in whole lines, each with a prefix. A line
// of more than 64 KiB is split.
class LineRelay {
 public:
  // `source` must be nonblocking, and `output` must outlive the relay.
  LineRelay(Fd source, OutputBuffer& output, std::string prefix)
      : source_(std::move(source)),
        output_(&output),
        prefix_(std::move(prefix)) {}

  // Returns the descriptor to poll for reading, or -1 if the pipe is closed or
  // the output is full.
  int source_fd() const { return output_->is_full() ? -1 : source_.get(); }

  // Reads from the pipe once, unless the output is full, and forwards the
  // complete lines.
  void Pump() {
    if (source_fd() >= 0) Read();
  }

  // Forwards all that is left in the pipe, including an unfinished last line,
  // and closes the pipe. Call it when the process has exited.
  void Finish();

 private:
  // Reads from the pipe once and forwards the complete lines. Closes the pipe
  // at its end or on an error. Returns whether anything was read.
  bool Read();

  // Moves the complete lines of `pending_` to the output, each after the
  // prefix. With `unfinished_too`, it first ends an unfinished line with a
  // newline.
  void ForwardLines(bool unfinished_too);

  Fd source_;
  OutputBuffer* output_;
  std::string prefix_;
  std::string pending_;  // Text that has been read but not forwarded.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LAUNCH_LINE_RELAY_H_
