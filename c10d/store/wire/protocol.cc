#include "tandem/c10d/store/wire/protocol.h"

#include <array>

#include "tandem/core/status.h"

namespace tandem::c10d::protocol {
namespace {

// The fields of each opcode: k a key, v a value, 4 and 8 an integer of that
// many bytes; * a count, and that many of the fields that follow.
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

// Reads fields until one is cut off or invalid, and nothing after that.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  bool can_continue() const { return error_.ok() && length_ <= bytes_.size(); }

  absl::StatusOr<size_t> result() const {
    if (!error_.ok()) return error_;
    if (length_ > kMaxMessageBytes) {
      return InvalidArgument("a request exceeds %d bytes", kMaxMessageBytes);
    }
    return length_;
  }

  std::string_view Take(size_t count) {
    if (!can_continue()) return {};
    length_ += count;
    return can_continue() ? bytes_.substr(length_ - count, count)
                          : std::string_view();
  }

  template <typename T>
  T Integer() {
    T value = 0;
    Take(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }

  size_t Count(size_t limit, const char* what) {
    const auto count = Integer<uint64_t>();
    if (count <= limit) return count;
    error_ =
        InvalidArgument("%d %s exceed the limit of %d", count, what, limit);
    return 0;
  }

 private:
  std::string_view bytes_;
  size_t length_ = 0;
  absl::Status error_;
};

}  // namespace

absl::StatusOr<size_t> ParseRequest(std::string_view bytes, Request& request) {
  Reader reader(bytes);
  const auto opcode = reader.Integer<uint8_t>();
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
    repeats = reader.Count(kMaxKeysPerRequest, "keys");
  }
  for (; repeats > 0 && reader.can_continue(); --repeats) {
    for (const char field : fields) {
      if (field == 'k') {
        request.keys.push_back(
            reader.Take(reader.Count(kMaxKeyBytes, "bytes of key")));
      } else if (field == 'v') {
        request.values.push_back(
            reader.Take(reader.Count(kMaxValueBytes, "bytes of value")));
      } else {
        request.number = field == '4' ? reader.Integer<uint32_t>()
                                      : reader.Integer<int64_t>();
      }
    }
  }
  return reader.result();
}

}  // namespace tandem::c10d::protocol
