// Implements c10d/flight_record.h: writes flight records as Chrome traces.
//
// A trace is kHead, then the ranks' tracks with kSeparator between them, then
// kTail. A rank adds its track to a file by writing over the tail, under flock.

#include "tandem/c10d/flight_record.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <string_view>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

constexpr std::string_view kHead =
    "{\"otherData\": {\"tandemFlightRecord\": 1}, \"traceEvents\": [\n";
constexpr std::string_view kSeparator = ",\n";
constexpr std::string_view kTail = "\n]}\n";

// Returns the length in bytes of the character at the start of `text`, or 0 if
// it is not valid UTF-8.
size_t Utf8CharacterLength(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t length = std::countl_one(lead);
  if (length == 0) return 1;
  if (length == 1 || length > std::min<size_t>(text.size(), 4)) return 0;
  uint32_t code_point = lead & (0x7F >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xC0) != 0x80) return 0;
    code_point = code_point << 6 | (byte & 0x3F);
  }
  // Reject overlong encodings, code points beyond Unicode, and the surrogates
  // (0xD800 to 0xDFFF).
  constexpr std::array<uint32_t, 5> kMinCodePoint = {0, 0, 0x80, 0x800,
                                                     0x10000};
  return code_point >= kMinCodePoint[length] && code_point <= 0x10FFFF &&
                 code_point >> 11 != 0x1B
             ? length
             : 0;
}

// Returns `text` as a JSON string, with U+FFFD for each byte that is not valid
// UTF-8. The reason for an abort or a host's name may hold any bytes.
std::string QuoteJson(std::string_view text) {
  std::string json = "\"";
  while (!text.empty()) {
    const size_t length = Utf8CharacterLength(text);
    const auto lead = static_cast<uint8_t>(text[0]);
    if (length == 0 || lead < ' ' || lead == '"' || lead == '\\') {
      absl::StrAppendFormat(&json, "\\u%04x", length == 0 ? 0xFFFD : lead);
    } else {
      json += text.substr(0, length);
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return json + '"';
}

// Converts to whole microseconds. Viewers read a fraction as a double, which at
// today's date is too coarse to keep neighbouring slices from overlapping.
int64_t Microseconds(int64_t nanos) { return nanos / 1000; }

// Returns the trace events of one rank, joined by kSeparator.
//
// The slices of a track may not overlap, so a collective is drawn from the end
// of the previous one if it was issued earlier. Transfers do overlap, and are
// drawn as asynchronous slices beside the track.
std::string TrackOf(const FlightRecord& record) {
  constexpr std::array<const char*, 4> kStates = {"waiting", "running",
                                                  "succeeded", "failed"};
  std::vector<std::string> events;
  // The phases used are 'M' (the track's name), 'X' (a slice), 'b' and 'e' (the
  // two ends of an asynchronous slice) and 'i' (an instant).
  const auto add_event = [&](char phase, std::string_view name,
                             const std::string& rest) {
    // The ids are rank + 1, since viewers take process 0 for the kernel's idle
    // task.
    events.push_back(absl::StrFormat(
        R"({"ph": "%c", "pid": %d, "tid": %d, "name": %s, %s})", phase,
        record.self.rank + 1, record.self.rank + 1, QuoteJson(name), rest));
  };
  for (const char* key : {"process_name", "thread_name"}) {
    add_event('M', key,
              absl::StrFormat(R"("args": {"name": %s})",
                              QuoteJson(record.self.Describe())));
  }
  int64_t last_collective_end = 0;
  int64_t last_end = 0;
  for (const OperationRecord& operation : record.operations) {
    const Signature& signature = operation.signature;
    const std::string args = absl::StrFormat(
        R"("args": {"call": %s, "sequence": %d, "bytes": %d, "state": "%s", "issued": %d, "nanoseconds": %d%s})",
        QuoteJson(signature.Describe()), signature.sequence, operation.bytes,
        kStates[static_cast<size_t>(operation.state)],
        Microseconds(operation.issued_nanos),
        operation.ended_nanos - operation.issued_nanos,
        operation.peer < 0 ? ""
                           : absl::StrFormat(", \"peer\": %d", operation.peer));
    const bool is_collective = IsCollective(signature.kind);
    // The maxima also cover a system clock that was set back meanwhile.
    const int64_t begin = std::max(operation.issued_nanos,
                                   is_collective ? last_collective_end : 0);
    const int64_t end = std::max(operation.ended_nanos, begin);
    last_end = std::max(last_end, end);
    if (is_collective) {
      add_event(
          'X', NameOf(signature.kind),
          absl::StrFormat(R"("ts": %d, "dur": %d, %s)", Microseconds(begin),
                          Microseconds(end) - Microseconds(begin), args));
      last_collective_end = end;
      continue;
    }
    const std::string id =
        absl::StrFormat(R"("cat": "transfer", "id2": {"local": "%#x"})",
                        signature.sequence + 1);
    add_event(
        'b', NameOf(signature.kind),
        absl::StrFormat(R"(%s, "ts": %d, %s)", id, Microseconds(begin), args));
    add_event('e', NameOf(signature.kind),
              absl::StrFormat(R"(%s, "ts": %d)", id, Microseconds(end)));
  }
  if (!record.failure.ok()) {
    add_event(
        'i', "failure",
        absl::StrFormat(R"("s": "t", "ts": %d, "args": {"cause": %s})",
                        Microseconds(last_end == 0 ? absl::GetCurrentTimeNanos()
                                                   : last_end),
                        QuoteJson(MessageOf(record.failure))));
  }
  return absl::StrJoin(events, std::string(kSeparator));
}

// Takes an exclusive lock on `file`, or gives up after half a second. The rank
// that holds the lock may be stopped, and a failure must not wait for it.
absl::Status LockFile(const Fd& file) {
  const Deadline deadline = Deadline::After(absl::Milliseconds(500));
  while (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return SystemError("flock");
    if (deadline.Expired()) {
      return DeadlineExceeded("another process keeps it locked");
    }
    absl::SleepFor(absl::Microseconds(200));
  }
  return absl::OkStatus();
}

// Returns whether `file` contains `text` at `offset`.
bool HasTextAt(const Fd& file, off_t offset, std::string_view text) {
  std::string found(text.size(), '\0');
  return pread(file.get(), found.data(), found.size(), offset) ==
             std::ssize(text) &&
         found == text;
}

// Adds `track` to the trace file at `path`, or starts a trace if the file is
// missing or empty.
absl::Status AddTrack(const std::string& path, const std::string& track) {
  TANDEM_ASSIGN_OR_RETURN(
      const Fd file,
      Fd::FromCall(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666),
                   "open"));
  TANDEM_RETURN_IF_ERROR(LockFile(file));
  const off_t size = lseek(file.get(), 0, SEEK_END);
  const off_t offset = size == 0 ? 0 : size - std::ssize(kTail);
  if (size != 0 &&
      !(HasTextAt(file, 0, kHead) && HasTextAt(file, offset, kTail))) {
    return FailedPrecondition("it holds something other than a flight record");
  }
  const std::string bytes =
      absl::StrFormat("%s%s%s", size == 0 ? kHead : kSeparator, track, kTail);
  // Writing past the limit on file size would raise SIGXFSZ.
  if (offset + bytes.size() > MaxFileBytes()) {
    return ResourceExhausted("it would exceed ulimit -f");
  }
  lseek(file.get(), offset, SEEK_SET);
  absl::Status status = WriteAll(file.get(), bytes);
  // After a failed write, restore the file, so that the other ranks' tracks
  // stay readable.
  if (!status.ok() && ftruncate(file.get(), size) == 0 && size != 0) {
    lseek(file.get(), offset, SEEK_SET);
    WriteAll(file.get(), kTail).IgnoreError();
  }
  return status;
}

}  // namespace

std::string ToChromeTrace(absl::Span<const FlightRecord> records) {
  const auto add_track = [](std::string* json, const FlightRecord& record) {
    *json += TrackOf(record);
  };
  return absl::StrFormat(
      "%s%s%s", kHead,
      absl::StrJoin(records, std::string(kSeparator), add_track), kTail);
}

absl::Status AddToChromeTrace(const std::string& path,
                              const FlightRecord& record) {
  return Annotate(AddTrack(path, TrackOf(record)),
                  "cannot write the flight record " + path);
}

}  // namespace tandem::c10d
