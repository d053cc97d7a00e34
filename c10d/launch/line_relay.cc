#include "tandem/c10d/launch/line_relay.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>

namespace tandem::c10d {
namespace {

constexpr size_t kMaxPieceBytes = 65536;

constexpr size_t kTailBytes = 8192;

// How much Drain reads at most, which is enough to empty the largest pipe. The
// bound is for a rank's child that has left its group and never stops writing.
constexpr size_t kMaxFinalBytes = size_t{2} << 20;

// How long a process must pause before the text after its carriage return is
// shown. This is too short to notice, yet spans the writes of one piece.
constexpr absl::Duration kRedrawPause = absl::Milliseconds(100);

bool EndsPiece(char byte) { return byte == '\n' || byte == '\r'; }

}  // namespace

void OutputBuffer::Append(int writer, std::string_view text) {
  if (open_line_writer_ != 0 && open_line_writer_ != writer) queued_ += '\n';
  queued_.append(text);
  open_line_writer_ = text.back() == '\n' ? 0 : writer;
}

// The descriptor is shared with other processes, so it cannot be made
// nonblocking. But a pipe that polls as writable takes PIPE_BUF bytes without
// blocking, so each write is at most that long.
void OutputBuffer::Flush() {
  std::string_view rest = queued_;
  pollfd writable = {fd_, POLLOUT};
  while (!rest.empty() && poll(&writable, 1, 0) > 0) {
    // Write whole lines if possible, since other processes may write to the
    // same place.
    std::string_view piece = rest.substr(0, PIPE_BUF);
    if (const size_t end = piece.rfind('\n'); end != std::string_view::npos) {
      piece = piece.substr(0, end + 1);
    }
    const ssize_t written =
        TEMP_FAILURE_RETRY(write(fd_, piece.data(), piece.size()));
    if (written < 0 && errno == EAGAIN) break;
    rest.remove_prefix(written < 0 ? rest.size() : written);
  }
  queued_.erase(0, queued_.size() - rest.size());
  is_full_ = queued_.size() >= kMaxQueuedBytes;
}

void OutputTail::Append(std::string_view text) {
  text_.append(text);
  if (text_.size() > 2 * kTailBytes) text_.erase(0, text_.size() - kTailBytes);
}

void LineRelay::Pump() {
  if (source_fd() < 0) return;
  Read(kMaxPieceBytes);
  if (show_unfinished_at_.Expired()) ForwardUnfinished();
}

void LineRelay::Drain() { Read(kMaxFinalBytes); }

void LineRelay::Finish() {
  Drain();
  ForwardUnfinished();
  if (last_byte_ != '\n') Forward("\n");
  source_ = Fd();
}

void LineRelay::Read(size_t max_bytes) {
  // A pseudo-terminal gives at most 4 KiB to each read.
  std::array<char, 4096> buffer;
  for (size_t total = 0; total < max_bytes && source_.is_open();) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(read(source_.get(), buffer.data(), buffer.size()));
    if (count < 0 && errno == EAGAIN) return;
    if (count > 0) {
      Split(std::string_view(buffer.data(), count));
      total += count;
    } else {
      // A pseudo-terminal reports its end as EIO, after all of its data.
      source_ = Fd();
    }
  }
}

void LineRelay::Split(std::string_view text) {
  while (true) {
    const size_t end = std::ranges::find_if(text, EndsPiece) - text.begin();
    if (end == text.size()) break;
    unfinished_.append(text.substr(0, end + 1));
    ForwardUnfinished();
    text.remove_prefix(end + 1);
  }
  unfinished_.append(text);
  if (unfinished_.size() >= kMaxPieceBytes) {
    ForwardUnfinished();
  } else if (!unfinished_.empty() && last_byte_ != '\n') {
    show_unfinished_at_ = Deadline::After(kRedrawPause);
  }
}

void LineRelay::ForwardUnfinished() {
  if (!unfinished_.empty()) Forward(unfinished_);
  unfinished_.clear();
  show_unfinished_at_ = Deadline::Never();
}

void LineRelay::Forward(std::string_view piece) {
  tail_->Append(piece);
  const bool line_is_open = output_->HasOpenLine(writer_);
  if (last_byte_ != '\n' && EndsPiece(piece.front())) {
    // The piece only ends text that was forwarded earlier. It is dropped if
    // another writer has already ended that line.
    if (line_is_open) output_->Append(writer_, piece);
  } else {
    if (!line_is_open || last_byte_ == '\r') output_->Append(writer_, prefix_);
    output_->Append(writer_, piece);
  }
  last_byte_ = piece.back();
}

}  // namespace tandem::c10d
