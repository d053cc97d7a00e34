#include "tandem/c10d/line_relay.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <string_view>

namespace tandem::c10d {
namespace {

constexpr size_t kMaxLineBytes = 65536;

// Enough to empty the largest pipe. The bound is for a writer that outlives its
// rank and never stops.
constexpr int kMaxFinalReads = 32;

}  // namespace

bool LineRelay::Pump() {
  if (!source_.is_open()) return false;
  std::array<char, kMaxLineBytes> buffer;
  const ssize_t count =
      TEMP_FAILURE_RETRY(read(source_.get(), buffer.data(), buffer.size()));
  if (count > 0) {
    pending_.append(buffer.data(), count);
  } else if (count == 0 || errno != EAGAIN) {
    source_ = Fd();
  }
  WriteLines(/*unfinished_too=*/false);
  if (pending_.size() >= kMaxLineBytes) WriteLines(/*unfinished_too=*/true);
  return count > 0;
}

void LineRelay::Finish() {
  for (int reads = 0; reads < kMaxFinalReads && Pump(); ++reads) {
  }
  WriteLines(/*unfinished_too=*/true);
  source_ = Fd();
}

void LineRelay::WriteLines(bool unfinished_too) {
  if (unfinished_too && !pending_.empty() && pending_.back() != '\n')
    pending_ += '\n';
  std::string lines;
  size_t begin = 0;
  for (size_t end = pending_.find('\n'); end != std::string::npos;
       end = pending_.find('\n', begin)) {
    lines.append(prefix_).append(pending_, begin, end + 1 - begin);
    begin = end + 1;
  }
  pending_.erase(0, begin);
  WriteAll(destination_, lines)
      .IgnoreError();  // The job matters more than its log.
}

}  // namespace tandem::c10d
