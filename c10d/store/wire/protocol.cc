#include "tandem/c10d/store/wire/protocol.h"

#include <array>

#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"

namespace tandem::c10d::protocol {
namespace {

// The fields of each request, indexed by opcode. One character is one field:
//
//   k     a key
//   v     a value
//   4, 8  an integer of that many bytes
//   *     a 64-bit count; the remaining fields repeat that many times
constexpr std::array<std::string_view, 19> kFields = {
    "4",    // kValidate
    "kv",   // kSet
    "kvv",  // kCompareSet
    "k",    // kGet
    "k8",   // kAdd
    "*k",   // kCheck
    "*k",   // kWait
    "",     // kNumKeys
    "k",    // kDelete
    "kv",   // kAppend
    "*k",   // kMultiGet
    "*kv",  // kMultiSet
    "",     // kCancelWait
    "4",    // kPing
    "kv",   // kQueuePush
    "k",    // kQueuePop
    "k",    // kQueueLength
    "",     // kListKeys
    "k8",   // kBarrier
};

// Reads a request's fields in order. Once a field is incomplete or invalid, all
// further reads return zero or nothing, so callers need check only result().
class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  // Returns whether every field so far was complete and valid.
  bool can_continue() const { return error_.ok() && length_ <= bytes_.size(); }

  // Returns how many bytes the reads have asked for.
  size_t length() const { return length_; }

  // Returns the length that ParseRequest reports, or the first error.
  // `tag_bytes` of it do not count towards the limit.
  absl::StatusOr<size_t> result(size_t tag_bytes) const {
    if (!error_.ok()) return error_;
    if (length_ > kMaxMessageBytes + tag_bytes) {
      return InvalidArgument("a request exceeds %d bytes", kMaxMessageBytes);
    }
    return length_;
  }

  std::string_view ReadBytes(size_t count) {
    if (!can_continue()) return {};
    length_ += count;
    return can_continue() ? bytes_.substr(length_ - count, count)
                          : std::string_view();
  }

  template <typename T>
  T ReadInteger() {
    T value = 0;
    ReadBytes(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }

  // Reads a 64-bit length or count, which is invalid if it exceeds `limit`.
  // `what` names its unit for the error message.
  size_t ReadCount(size_t limit, const char* what) {
    const auto count = ReadInteger<uint64_t>();
    if (count <= limit) return count;
    error_ =
        InvalidArgument("%d %s exceed the limit of %d", count, what, limit);
    return 0;
  }

 private:
  std::string_view bytes_;
  // The bytes that the reads have asked for, which may exceed bytes_.size().
  size_t length_ = 0;
  absl::Status error_;
};

// Does what ParseRequest does, but leaves out of `request` the entries that
// `progress` covers. Advances `progress` to the start of the last entry
// reached.
absl::StatusOr<size_t> ParseRest(std::string_view bytes, Request& request,
                                 ParseProgress& progress) {
  Reader reader(bytes);
  auto opcode = reader.ReadInteger<uint8_t>();
  request.tag.reset();
  if (opcode == kTagOpcode) {
    request.tag = {.session = reader.ReadInteger<uint64_t>(),
                   .sequence = reader.ReadInteger<uint64_t>(),
                   .seen_position = reader.ReadInteger<uint64_t>()};
    opcode = reader.ReadInteger<uint8_t>();
    if (reader.can_continue() && !Writes(static_cast<Opcode>(opcode))) {
      return InvalidArgument("opcode %d has a tag, but is no write", opcode);
    }
  }
  if (opcode >= kFields.size()) {
    return InvalidArgument("%d is not an opcode", opcode);
  }
  request.opcode = static_cast<Opcode>(opcode);
  request.keys.clear();
  request.values.clear();

  std::string_view fields = kFields[opcode];
  size_t repeats = 1;
  if (fields.starts_with('*')) {
    fields.remove_prefix(1);
    repeats = reader.ReadCount(kMaxKeysPerRequest, "keys");
  }
  const size_t list_start = reader.length();
  reader.ReadBytes(progress.bytes);
  for (size_t entry = progress.entries;
       entry < repeats && reader.can_continue(); ++entry) {
    progress = {entry, reader.length() - list_start};
    for (const char field : fields) {
      if (field == 'k') {
        request.keys.push_back(
            reader.ReadBytes(reader.ReadCount(kMaxKeyBytes, "bytes of key")));
      } else if (field == 'v') {
        request.values.push_back(reader.ReadBytes(
            reader.ReadCount(kMaxValueBytes, "bytes of value")));
      } else {
        request.number = field == '4' ? reader.ReadInteger<uint32_t>()
                                      : reader.ReadInteger<int64_t>();
      }
    }
  }
  return reader.result(request.tag ? kTagBytes : 0);
}

}  // namespace

uint64_t RandomId() {
  return std::stoull(UniqueId().substr(0, 16), nullptr, /*base=*/16);
}

absl::StatusOr<size_t> ParseRequest(std::string_view bytes, Request& request) {
  ParseProgress none;
  return ParseRest(bytes, request, none);
}

absl::StatusOr<size_t> ParseRequest(std::string_view bytes, Request& request,
                                    ParseProgress& progress) {
  const bool skips_entries = progress.entries > 0;
  absl::StatusOr<size_t> length = ParseRest(bytes, request, progress);
  if (length.ok() && *length > bytes.size()) return length;
  progress = {};
  return skips_entries ? ParseRequest(bytes, request) : length;
}

}  // namespace tandem::c10d::protocol
