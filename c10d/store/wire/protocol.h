// The wire protocol of PyTorch's TCPStore. docs/reference/stores.md describes
// it.
//
// A request is a one-byte opcode followed by that opcode's fields, with no
// overall length or id. Integers are in host byte order, and a key or value is
// a 64-bit length followed by its bytes. Some requests have no reply, and there
// is no reply for an error.

#ifndef TANDEM_C10D_STORE_WIRE_PROTOCOL_H_
#define TANDEM_C10D_STORE_WIRE_PROTOCOL_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace tandem::c10d::protocol {

// How long the client and the server busy-poll for the next message before they
// sleep. See BusyPoller.
inline constexpr absl::Duration kBusyPollTime = absl::Microseconds(60);

// The first byte of a request. The values are PyTorch's, so their order is
// fixed.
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

// Returns whether a request with `opcode` may change what the store holds.
constexpr bool Writes(Opcode opcode) {
  using enum Opcode;
  return opcode == kSet || opcode == kCompareSet || opcode == kAdd ||
         opcode == kDelete || opcode == kAppend || opcode == kMultiSet ||
         opcode == kQueuePush || opcode == kQueuePop || opcode == kBarrier;
}

// Returns whether a call with `opcode` fails on some PyTorch servers, which
// lack the opcode and hang up. Some lack BARRIER too, but the client does
// without.
constexpr bool IsOptional(Opcode opcode) {
  return opcode > Opcode::kPing && opcode != Opcode::kBarrier;
}

// The number in the kValidate request with which every connection starts.
inline constexpr uint32_t kMagic = 0x3C85F7CE;

// Starts the keys under which Tandem's server keeps its reasons for refusing,
// that is, hanging up on, clients.
//
// The protocol has no error reply, so a server can report an error only by
// hanging up. The client then opens a new connection and gets RefusalKey(),
// whose value is "<status code> <message>". These keys cannot collide with
// users' keys, which start with "/".
inline constexpr std::string_view kRefusalPrefix = "refusal/";

// Returns the refusal key for the connection whose first PING carried the
// number `client`.
inline std::string RefusalKey(uint32_t client) {
  return std::string(kRefusalPrefix) + std::to_string(client);
}

// A key that only Tandem's server reports to CHECK as present. It tells a
// client that MULTI_GET of a missing key is safe there: PyTorch's older server
// hangs up on that. Like the refusal keys, it cannot collide with a user's.
inline constexpr std::string_view kReadsMissingKeys =
    "feature/reads-missing-keys";

// A key that only a server with a journal reports to CHECK as present. GET of
// it returns two u64: the store's id, which stays the same across restarts, and
// the position of the latest tagged write. See SessionTable.
inline constexpr std::string_view kJournalKey = "feature/journal";

// Identifies a write to a server with a journal, so that the client can send it
// again without its being applied twice. On the wire, kTagOpcode and these
// fields come directly before the write's own opcode.
struct WriteTag {
  // A random number. A session has one write in progress at most.
  uint64_t session = 0;
  // Grows with each new write of the session.
  uint64_t sequence = 0;
  // A position that the server reported before the write was first sent.
  uint64_t seen_position = 0;
};

// Only Tandem has this opcode. It is far from PyTorch's, which may grow.
inline constexpr uint8_t kTagOpcode = 0x80;
inline constexpr size_t kTagBytes = sizeof(kTagOpcode) + sizeof(WriteTag);

// The server answers a tagged write with a receipt: one of these bytes, and its
// latest position as a u64. After kWriteApplied comes the write's usual reply,
// if it has one. kWriteForgotten means that the server has ignored this copy of
// the write, and no longer knows what became of any earlier copy.
inline constexpr uint8_t kWriteApplied = 0;
inline constexpr uint8_t kWriteForgotten = 1;

// Returns 64 random bits, as the id of a session or of a store.
uint64_t RandomId();

// The one-byte replies to CHECK.
inline constexpr uint8_t kAllPresent = 0;
inline constexpr uint8_t kSomeMissing = 1;

// The one-byte replies to a WAIT or BARRIER that is satisfied, and to
// CANCEL_WAIT.
inline constexpr uint8_t kWaitEnded = 0;
inline constexpr uint8_t kWaitCancelled = 1;

// Limits on the fields of a request. PyTorch has the same ones.
inline constexpr size_t kMaxKeyBytes = 8192;
inline constexpr size_t kMaxValueBytes = size_t{8} << 20;
inline constexpr size_t kMaxKeysPerRequest = 131072;

// Tandem's own limit on a whole request or reply. A tag does not count.
inline constexpr size_t kMaxMessageBytes = size_t{64} << 20;

// Appends an integer or an opcode to `message`, in host byte order.
template <typename T>
  requires std::is_integral_v<T> || std::is_enum_v<T>
void Put(std::string& message, T value) {
  message.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

// Appends a key or value to `message`: its length, and then its bytes.
inline void PutBytes(std::string& message, std::string_view bytes) {
  Put<uint64_t>(message, bytes.size());
  message.append(bytes);
}

// Appends `tag` to `message`. A write must follow.
inline void PutTag(std::string& message, const WriteTag& tag) {
  Put(message, kTagOpcode);
  Put(message, tag.session);
  Put(message, tag.sequence);
  Put(message, tag.seen_position);
}

// The fields of a request, as views of the bytes that it was parsed from.
struct Request {
  Opcode opcode = Opcode::kValidate;
  std::vector<std::string_view> keys;
  std::vector<std::string_view> values;
  // The integer field, if there is one: the magic number of VALIDATE, the nonce
  // of PING, the amount of ADD or the size of BARRIER.
  int64_t number = 0;
  // Only a write may have a tag.
  std::optional<WriteTag> tag;
};

// Parses the request at the start of `bytes` into `request`, and returns its
// length. A length greater than bytes.size() means that the request is
// incomplete and has at least that length; `request` is then not usable.
// Returns InvalidArgument for an unknown opcode or an exceeded limit.
absl::StatusOr<size_t> ParseRequest(std::string_view bytes, Request& request);

// How much of an incomplete request's list of keys has been parsed: the number
// of whole entries, and their length.
struct ParseProgress {
  size_t entries = 0;
  size_t bytes = 0;
};

// Does the same for a request that arrives in pieces, in linear time for all
// the calls together. Pass the same `progress` each time; it is reset once the
// request is complete.
absl::StatusOr<size_t> ParseRequest(std::string_view bytes, Request& request,
                                    ParseProgress& progress);

}  // namespace tandem::c10d::protocol

#endif  // TANDEM_C10D_STORE_WIRE_PROTOCOL_H_
