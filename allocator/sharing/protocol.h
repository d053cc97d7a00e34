// The protocol between a process that imports a block and the one that exports
// it.
//
// The exporter listens on a local (Unix domain) socket. An importer connects,
// and asks for the size of the block that a token names. It then asks for each
// piece of the block in turn, a piece being as much as one descriptor holds:
//
//   importer                          exporter
//   Request{token, kDescribe}  --->
//                              <---   Reply with the block's size
//   Request{token, offset}     --->
//                              <---   Reply, and the piece's descriptor
//
// The exporter keeps the block alive for as long as the connection is open. The
// kernel closes the connection if the importer dies. Both processes are on one
// host, so the structs are sent as their raw bytes.

#ifndef TANDEM_ALLOCATOR_SHARING_PROTOCOL_H_
#define TANDEM_ALLOCATOR_SHARING_PROTOCOL_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"

namespace tandem::allocator::sharing {

// The characters in an exporter's id or a block's token. Each is a UniqueId.
inline constexpr size_t kIdLength = 24;

// An Offer's handle is this prefix, the exporter's id, a colon and the block's
// token.
inline constexpr std::string_view kHandlePrefix = "tandem-block-1:";

// Returns the name of the local socket on which that exporter listens.
inline std::string SocketName(std::string_view exporter_id) {
  return absl::StrFormat("tandem-blocks-%s", exporter_id);
}

// A message from the importer.
struct Request {
  // The `offset` that asks for the description of the whole block.
  static constexpr uint64_t kDescribe = UINT64_MAX;

  std::array<char, kIdLength> token;
  uint64_t offset;  // Where in the block the wanted piece starts.
};

// The exporter's answer to one Request. A successful reply about a piece is
// followed by that piece's descriptor.
struct Reply {
  int32_t status_code;    // An absl::StatusCode; zero for success.
  uint32_t on_host;       // Non-zero for host memory, zero for a GPU's.
  uint64_t block_bytes;   // The block's requested size.
  uint64_t shared_bytes;  // That size, rounded up to whole pages.
  uint64_t piece_offset;  // Where the piece starts in its descriptor's memory.
  uint64_t piece_bytes;
  // The error message. It ends at the first zero, or fills the array.
  std::array<char, 216> error;
};

// Returns the raw bytes of a Request or a Reply, for sending.
template <typename Message>
std::string_view BytesOf(const Message& message) {
  return {reinterpret_cast<const char*>(&message), sizeof(message)};
}

}  // namespace tandem::allocator::sharing

#endif  // TANDEM_ALLOCATOR_SHARING_PROTOCOL_H_
