// The wire protocol of PyTorch's TCPStore. docs/store.md describes it.

#ifndef TANDEM_C10D_STORE_WIRE_PROTOCOL_H_
#define TANDEM_C10D_STORE_WIRE_PROTOCOL_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace tandem::c10d::protocol {

// The length of the BusyPoller at each end.
inline constexpr absl::Duration kBusyPollTime = absl::Microseconds(60);

enum class Opcode : uint8_t {
  kValidate,
  kSet,
  kCompareSet,
  kGet,
  kAdd,
  kCheck,
  kWait,
  kNumKeys,
  kDelete,
  kAppend,
  kMultiGet,
  kMultiSet,
  kCancelWait,
  kPing,
  kQueuePush,
  kQueuePop,
  kQueueLength,
  kListKeys,
  kBarrier,
};

// Whether a request may change what the store holds.
constexpr bool Writes(Opcode opcode) {
  using enum Opcode;
  return opcode == kSet || opcode == kCompareSet || opcode == kAdd ||
         opcode == kDelete || opcode == kAppend || opcode == kMultiSet ||
         opcode == kQueuePush || opcode == kQueuePop || opcode == kBarrier;
}

inline constexpr uint32_t kMagic = 0x3C85F7CE;

// The protocol has no error reply, so a server can only hang up. Tandem's keeps
// the reason, as "<code> <message>", for a GET of this key on a new connection.
// `client` is the number in the old one's first PING. Users' keys start with
// "/".
inline constexpr std::string_view kRefusalPrefix = "refusal/";
inline std::string RefusalKey(uint32_t client) {
  return std::string(kRefusalPrefix) + std::to_string(client);
}

// One-byte replies.
inline constexpr uint8_t kAllPresent = 0;
inline constexpr uint8_t kSomeMissing = 1;
inline constexpr uint8_t kWaitEnded = 0;
inline constexpr uint8_t kWaitCancelled = 1;

// The first three are PyTorch's limits too.
inline constexpr size_t kMaxKeyBytes = 8192;
inline constexpr size_t kMaxValueBytes = size_t{8} << 20;
inline constexpr size_t kMaxKeysPerRequest = 131072;
inline constexpr size_t kMaxMessageBytes = size_t{64}
                                           << 20;  // A whole request or reply.

// Integers travel in host order.
template <typename T>
  requires std::is_integral_v<T> || std::is_enum_v<T>
void Put(std::string& message, T value) {
  message.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

inline void PutBytes(std::string& message, std::string_view bytes) {
  Put<uint64_t>(message, bytes.size());
  message.append(bytes);
}

// The fields of a request, as views of the bytes that it was parsed from.
struct Request {
  Opcode opcode = Opcode::kValidate;
  std::vector<std::string_view> keys;
  std::vector<std::string_view> values;
  int64_t number = 0;  // The magic number, nonce, amount or world size.
};

// Parses the request at the start of `bytes` and returns its length. A length
// beyond bytes.size() means that it is incomplete, and at least that long. An
// unknown opcode or a broken limit is an error.
absl::StatusOr<size_t> ParseRequest(std::string_view bytes, Request& request);

}  // namespace tandem::c10d::protocol

#endif  // TANDEM_C10D_STORE_WIRE_PROTOCOL_H_
