// The wire format between agents, and its parser. A link carries a sequence of
// frames, each laid out as follows, with integers in host byte order:
//
//   FrameHeader
//   BlobEntry       x num_blobs
//   ReferenceEntry  x num_references
//   the body, of body_bytes
//   the bytes of each inline blob
//
// A blob holds the elements of one large tensor. It is either inline, or lies
// in the sender's pool: shared memory that the receiver has mapped.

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

// The type of a frame, which gives its `id` and `detail` their meanings. The
// order matters: AgentImpl::OnFrame tests for the range kAcquire to kPeerLost,
// and FrameParser takes kShutdown as the last.
enum class Kind : uint32_t {
  // Starts call `id`, where 0 asks for no reply. `detail` is the baggage's id,
  // or 0. The body has the function's name, its signature and the arguments.
  kRequest,
  // Carries the result of call `id`.
  kReply,
  // Fails call `id` with the status encoded in the body.
  kError,
  // Tells the callee that the caller has given up on call `id`.
  kCancel,
  // Says that the sender has finished with the blob at offset `id` of the
  // receiver's pool.
  kFreeBlob,

  // Reference counting: see agent/reference_counter.h.
  //
  // Borrower to owner: the sender has received references[0] from rank
  // `detail`.
  kAcquire,
  // Owner to borrower: the reference passed on under pin `id` has been counted.
  kUnpin,
  // Borrower to owner: the sender has dropped one reference to value `id`.
  kRelease,
  // To all: the sender has lost rank `id`, and has read its last frame.
  kPeerLost,

  // Shutdown: see agent/shutdown.cc.
  //
  // Says that the sender is idle. `detail` is 1 if it has been busy since its
  // previous report.
  kIdleReport,
  // Says that the sender has shut down. `detail` is 1 if it was in the orderly
  // way, after all calls had ended.
  kShutdown,
};

// Says how large a blob is, and where its bytes are.
struct BlobEntry {
  // The offset of a blob whose bytes follow the body in the stream.
  static constexpr uint64_t kInline = UINT64_MAX;

  uint64_t bytes;
  uint64_t offset;  // In the sender's pool, or kInline.
};

// A Remote as it is sent.
struct ReferenceEntry {
  uint64_t owner;  // The owner's rank.
  uint64_t id;     // The value's id on its owner.
  uint64_t pin;    // The id of the sender's pin, or 0 if it needs none.
};

// A frame in memory, before it is encoded or after it is parsed.
struct Frame {
  // Returns the frame's bytes up to the end of the body. Inline blobs are sent
  // after them, from their own memory.
  std::string Encode() const;

  Kind kind = Kind::kRequest;
  uint64_t id = 0;
  uint64_t detail = 0;
  std::string body;
  std::vector<ReferenceEntry> references;
  std::vector<Storage> blobs;
  std::vector<BlobEntry> entries;  // One for each blob.
};

// The fixed-size start of every frame.
struct FrameHeader {
  Kind kind;
  uint32_t unused;
  uint32_t num_blobs;
  uint32_t num_references;
  uint64_t id;
  uint64_t detail;
  uint64_t body_bytes;
};

// Turns a stream of bytes into frames. It has no buffer of its own: the caller
// writes bytes to destination(), which points into the frame being built, and
// then calls Advance.
//
// It allocates at most `limit` bytes for one frame. A blob that is in the
// sender's pool is left as an empty Storage, for the caller to fill in.
//
// Thread-compatible. It must not be used again after an error.
class FrameParser {
 public:
  FrameParser(size_t limit, Allocator allocator)
      : limit_(limit), allocator_(std::move(allocator)) {}
  FrameParser(const FrameParser&) = delete;
  FrameParser& operator=(const FrameParser&) = delete;

  // Returns where the next bytes of the stream must be written. Never empty.
  absl::Span<char> destination() const { return destination_; }

  // Records that the first `count` bytes of destination() have been written.
  // Returns the frame if they complete one, and DataLoss if the frame is of no
  // known kind or exceeds the limit.
  absl::StatusOr<std::optional<Frame>> Advance(size_t count);

 private:
  // The sections of a frame, in the order in which they arrive.
  enum class Section { kHeader, kBlobEntries, kReferences, kBody, kBlob };

  template <typename T>
  static absl::Span<char> BytesOf(T* values, size_t count) {
    return {reinterpret_cast<char*>(values), count * sizeof(T)};
  }

  // Deducts `count` items from what is left of the limit, without overflowing.
  // Fails if they do not fit.
  absl::Status Charge(uint64_t count, size_t bytes_each);

  // Validates `header_`, and allocates the entries and the body.
  absl::Status BeginFrame();

  // Adds the next blob to the frame. If it is inline, allocates it and makes it
  // the destination.
  absl::Status BeginBlob();

  const size_t limit_;
  const Allocator allocator_;  // For inline blobs.
  FrameHeader header_ = {};
  Frame frame_;                 // The frame being built.
  size_t remaining_bytes_ = 0;  // What `frame_` has not used of `limit_`.

  // The section being read, and its bytes that have yet to arrive.
  Section section_ = Section::kHeader;
  absl::Span<char> destination_ = BytesOf(&header_, 1);
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_WIRE_FRAME_H_
