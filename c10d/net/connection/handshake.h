// What two ranks tell each other in order to connect: each rank's Listing,
// which goes through the store, and the Hello that opens a connection.

#ifndef TANDEM_C10D_NET_CONNECTION_HANDSHAKE_H_
#define TANDEM_C10D_NET_CONNECTION_HANDSHAKE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace tandem::c10d::net {

// The version of everything that ranks send each other over these connections.
// Ranks with different versions refuse to form a group.
inline constexpr uint8_t kProtocolVersion = 3;

// The length of a secret, which is a UniqueId.
inline constexpr size_t kSecretBytes = 24;

// What a connection is for. Two ranks have at most one for each purpose, so
// that traffic of one kind never waits behind that of another.
enum class Channel : uint8_t {
  kControl,      // The failure detector's messages.
  kCollectives,  // The data of collectives.
  kTransfers,    // The data of sends and receives.
  kRpc,          // An RPC agent's frames.
};
inline constexpr size_t kNumChannels = 4;

// Where a rank listens, and for which backend.
struct Listing {
  // Parses the result of Serialize. Fails if `text` is damaged or of another
  // version, with a phrase whose subject is the rank.
  static absl::StatusOr<Listing> Parse(std::string_view text);

  std::string Serialize() const;

  // Made for this group, and presented by whoever sends this rank a Hello. Each
  // rank has its own, so a program that takes over a departed rank's port
  // learns no other.
  std::string secret;
  std::string address;  // Numeric. Empty if it does not listen on TCP.
  int port = 0;
  std::string local_name;  // Empty if it has no local socket.
  std::string backend;     // One word. Empty for an RPC agent.
};

// The first bytes on a connection, in each direction. The caller sends its
// Hello first, and the other rank answers only if it accepts the connection.
struct Hello {
  static Hello Make(std::string_view secret, Channel channel, int from, int to);

  // Returns OK if this is from another of `ranks`, and is meant for `rank`,
  // which has `own_secret`. Otherwise the message says why not.
  absl::Status Check(std::string_view own_secret, int rank, int ranks) const;

  std::array<char, 6> magic;
  uint8_t version;
  Channel channel;
  int32_t from;
  int32_t to;
  std::array<char, kSecretBytes> secret;
};
static_assert(std::has_unique_object_representations_v<Hello>);

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_CONNECTION_HANDSHAKE_H_
