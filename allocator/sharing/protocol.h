// What an importer and an exporter say to each other.
//
// The exporter listens on a local socket. An importer connects, asks for a
// block by its token, and then for each piece of it. The connection is its hold
// on the block: the kernel closes that if the importer dies.

#ifndef TANDEM_ALLOCATOR_SHARING_PROTOCOL_H_
#define TANDEM_ALLOCATOR_SHARING_PROTOCOL_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"

namespace tandem::allocator::sharing {

// Of a UniqueId.
inline constexpr size_t kIdLength = 24;

// A handle is this, the exporter's id, a colon and the block's token.
inline constexpr std::string_view kHandlePrefix = "tandem-block-1:";

inline std::string SocketName(std::string_view exporter_id) {
  return absl::StrFormat("tandem-blocks-%s", exporter_id);
}

struct Request {
  // In place of an offset: asks about the whole block.
  static constexpr uint64_t kDescribe = UINT64_MAX;

  std::array<char, kIdLength> token;
  uint64_t offset;
};

// If it is about a piece and has no error, that piece's descriptor follows.
struct Reply {
  int32_t status_code;
  uint32_t on_host;
  uint64_t block_bytes;   // As they were requested.
  uint64_t shared_bytes;  // In whole pages.
  uint64_t piece_offset;
  uint64_t piece_bytes;
  std::array<char, 216> error;  // Ends at a zero, or at its end.
};

template <typename Message>
std::string_view BytesOf(const Message& message) {
  return {reinterpret_cast<const char*>(&message), sizeof(message)};
}

}  // namespace tandem::allocator::sharing

#endif  // TANDEM_ALLOCATOR_SHARING_PROTOCOL_H_
