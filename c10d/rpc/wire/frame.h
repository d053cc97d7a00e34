// What agents send each other. Integers are in host order.
//
// A frame is a header, its blobs' entries, its references' entries, its body,
// and then the bytes of the blobs that are not in the sender's pool.

#ifndef TANDEM_C10D_RPC_WIRE_FRAME_H_
#define TANDEM_C10D_RPC_WIRE_FRAME_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/core/storage.h"

namespace tandem::c10d::rpc::internal {

enum class Kind : uint32_t {
  kRequest,  // The call `id`, or 0 for no reply; with the baggage `detail`.
  kReply,    // To the call `id`, as are the next two.
  kError,
  kCancel,
  kFreeBlob,  // The one at offset `id` of the receiver's pool.
  kAcquire,  // The sender now holds references[0], which rank `detail` gave it.
  kUnpin,    // The owner knows of the reference that was passed under the pin
             // `id`.
  kRelease,  // The sender no longer holds the value `id`.
  kGone,     // The sender has read all that rank `id` will ever send it.
  kWave,     // The sender is idle in its shutdown; `detail` says if it has been
             // busy.
  kGoodbye,  // It has shut down; in the orderly way, if `detail` says so.
};

struct BlobEntry {
  static constexpr uint64_t kFollows = UINT64_MAX;

  uint64_t bytes;
  uint64_t offset;  // In the sender's pool, or kFollows.
};

struct ReferenceEntry {
  uint64_t owner;
  uint64_t id;
  uint64_t pin;
};

struct Frame {
  // All but the blobs' bytes.
  std::string Encode() const;

  Kind kind = Kind::kRequest;
  uint64_t id = 0;
  uint64_t detail = 0;
  std::string body;
  std::vector<ReferenceEntry> references;
  std::vector<Storage> blobs;
  std::vector<BlobEntry> entries;  // One for each blob.
};

struct FrameHeader {
  Kind kind;
  uint32_t unused;
  uint32_t num_blobs;
  uint32_t num_references;
  uint64_t id;
  uint64_t detail;
  uint64_t body_bytes;
};

// Turns a stream of bytes into frames, with no copy of its own. It allocates no
// more than `limit` bytes for one, and leaves blobs that are in a pool empty.
//
// Thread-compatible. After an error it is of no more use.
class FrameParser {
 public:
  FrameParser(size_t limit, Allocator allocator)
      : limit_(limit), allocator_(std::move(allocator)) {}
  FrameParser(const FrameParser&) = delete;
  FrameParser& operator=(const FrameParser&) = delete;

  // Where the next bytes go. Never empty.
  absl::Span<char> room() const { return room_; }

  // Says that `count` bytes of the room are filled. Returns a frame if that
  // ended one.
  absl::StatusOr<std::optional<Frame>> Advance(size_t count);

 private:
  enum class Part { kHeader, kBlobEntries, kReferences, kBody, kBlob };

  template <typename T>
  static absl::Span<char> BytesOf(T* values, size_t count) {
    return {reinterpret_cast<char*>(values), count * sizeof(T)};
  }

  absl::Status Spend(uint64_t count, size_t bytes_each);
  absl::Status BeginFrame();
  absl::Status BeginBlob();

  const size_t limit_;
  const Allocator allocator_;
  FrameHeader header_ = {};
  Frame frame_;
  size_t left_ = 0;  // Of the limit.
  Part part_ = Part::kHeader;
  absl::Span<char> room_ = BytesOf(&header_, 1);
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_WIRE_FRAME_H_
