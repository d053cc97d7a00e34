#include "tandem/c10d/launch/line_relay.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>

namespace tandem::c10d {
namespace {

constexpr size_t kMaxLineBytes = 65536;

// How many reads Finish makes at most, which is enough to empty the largest
// pipe. The bound is for a rank's child that outlives it and never stops
// writing.
constexpr int kMaxFinalReads = 32;

}  // namespace

// The descriptor is shared with other processes, so it cannot be made
// nonblocking. But a pipe that polls as writable takes PIPE_BUF bytes without
// blocking, so each write is at most that long.
void OutputBuffer::Flush() {
  std::string_view rest = queued_;
  pollfd writable = {fd_, POLLOUT};
  while (!rest.empty() && poll(&writable, 1, 0) > 0) {
    // Write whole lines if possible, since stdout and stderr may lead to the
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
}

void LineRelay::Finish() {
  for (int reads = 0; reads < kMaxFinalReads && source_.is_open() && Read();
       ++reads) {
  }
  ForwardLines(/*unfinished_too=*/true);
  source_ = Fd();
}

bool LineRelay::Read() {
  std::array<char, kMaxLineBytes> buffer;
  const ssize_t count =
      TEMP_FAILURE_RETRY(read(source_.get(), buffer.data(), buffer.size()));
  if (count > 0) {
    pending_.append(buffer.data(), count);
  } else if (count == 0 || errno != EAGAIN) {
    source_ = Fd();
  }
  ForwardLines(/*unfinished_too=*/false);
  if (pending_.size() >= kMaxLineBytes) ForwardLines(/*unfinished_too=*/true);
  return count > 0;
}

void LineRelay::ForwardLines(bool unfinished_too) {
  if (unfinished_too && !pending_.empty() && pending_.back() != '\n') {
    pending_ += '\n';
  }
  size_t begin = 0;
  for (size_t end = pending_.find('\n'); end != std::string::npos;
       end = pending_.find('\n', begin)) {
    output_->Append(prefix_);
    output_->Append(std::string_view(pending_).substr(begin, end + 1 - begin));
    begin = end + 1;
  }
  pending_.erase(0, begin);
}

}  // namespace tandem::c10d
