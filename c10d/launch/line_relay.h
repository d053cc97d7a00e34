// Merges the output of several processes without mixing their lines, and
// without ever blocking. Each output stream has a LineRelay, and the relays
// share an OutputBuffer for each destination. The caller polls their
// descriptors. The classes are thread-compatible.

#ifndef TANDEM_C10D_LAUNCH_LINE_RELAY_H_
#define TANDEM_C10D_LAUNCH_LINE_RELAY_H_

#include <string>
#include <string_view>
#include <utility>

#include "tandem/core/deadline.h"
#include "tandem/core/os/fd.h"

namespace tandem::c10d {

// Queues text for a descriptor whose reader may be slow, and keeps each line to
// one writer. It does not own the descriptor.
class OutputBuffer {
 public:
  explicit OutputBuffer(int fd) : fd_(fd) {}

  // Returns the descriptor to poll for writing, or -1 if nothing is queued.
  int blocked_fd() const { return queued_.empty() ? -1 : fd_; }

  // Returns whether the last Flush left so much queued that the relays should
  // stop reading. The processes then block in their writes. Only Flush changes
  // the answer, so one relay that floods cannot take the others' turn.
  bool is_full() const { return is_full_; }

  // Returns a number that identifies a new writer to the two methods below.
  int AddWriter() { return ++writers_; }

  // Returns whether the last line is `writer`'s, and has no newline yet.
  bool HasOpenLine(int writer) const { return open_line_writer_ == writer; }

  // Queues `text`, which must not be empty. If another writer has a line open,
  // it first ends that line with a newline.
  void Append(int writer, std::string_view text);

  // Writes as much as the descriptor takes without blocking. If a write fails,
  // it drops all queued text.
  void Flush();

 private:
  static constexpr size_t kMaxQueuedBytes = size_t{1} << 18;

  int fd_;
  std::string queued_;
  bool is_full_ = false;
  int writers_ = 0;
  int open_line_writer_ = 0;  // 0 if the last line has its newline.
};

// Keeps the last 8 to 16 KiB of what a process has written.
class OutputTail {
 public:
  void Append(std::string_view text);
  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

// Copies a pipe or pseudo-terminal to an OutputBuffer in whole pieces, each
// with a prefix. A piece ends with a newline or a carriage return, so a
// progress bar is one line of many pieces. A newline or carriage return that
// directly follows a carriage return gets no prefix, which keeps CRLF whole.
//
// An unfinished piece is held back, unless it has grown to 64 KiB, or it
// follows a carriage return and the process has paused: many progress bars
// print the carriage return first. The rest of such a piece continues its line,
// or gets a line and a prefix of its own if another writer came between.
class LineRelay {
 public:
  // `source` must be nonblocking, `prefix` must not be empty, and `output` and
  // `tail` must outlive the relay. `tail` gets a copy of each piece.
  LineRelay(Fd source, OutputBuffer& output, OutputTail& tail,
            std::string prefix)
      : source_(std::move(source)),
        output_(&output),
        tail_(&tail),
        writer_(output.AddWriter()),
        prefix_(std::move(prefix)) {}

  // Returns the descriptor to poll for reading, or -1 if the source is closed
  // or the output is full.
  int source_fd() const { return output_->is_full() ? -1 : source_.get(); }

  // Returns when Pump must be called even if there is nothing to read.
  Deadline pump_at() const {
    return source_fd() >= 0 ? show_unfinished_at_ : Deadline::Never();
  }

  // Reads what is available, up to about 64 KiB, and forwards the pieces. Does
  // nothing while the output is full.
  void Pump();

  // Reads all that is available and forwards the pieces, even if the output is
  // full.
  void Drain();

  // Returns the text that has been read but not forwarded.
  const std::string& unfinished() const { return unfinished_; }

  // Forwards all that is left in the source, ends the last line, and closes the
  // source. Call it when the processes that write to it have exited.
  void Finish();

 private:
  // Reads and forwards pieces until the source is empty or at least `max_bytes`
  // have been read. Closes the source at its end or on an error.
  void Read(size_t max_bytes);

  // Forwards `text`, which is the next bytes of the source, as far as its last
  // complete piece, and keeps the rest in `unfinished_`.
  void Split(std::string_view text);

  // Forwards and clears `unfinished_`.
  void ForwardUnfinished();

  // Gives the output a piece or a part of one, with the prefix if it needs one.
  void Forward(std::string_view piece);

  Fd source_;
  OutputBuffer* output_;
  OutputTail* tail_;
  int writer_;  // This relay's number in `output_`.
  std::string prefix_;
  std::string unfinished_;
  // The last byte forwarded, which tells whether a line or a piece is open.
  char last_byte_ = '\n';
  Deadline show_unfinished_at_ = Deadline::Never();
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LAUNCH_LINE_RELAY_H_
