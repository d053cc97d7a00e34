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

#include <array>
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
// order matters: the functions below test for ranges, and FrameParser takes
// kCredit as the last.
enum class Kind : uint16_t {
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
  // Offers the sender's pool, whose descriptor travels with this frame.
  kOfferPool,
  // Answers kOfferPool. `detail` is 1 if the sender has mapped the pool.
  kAnswerPool,
  // Offers a ring for the receiver to write its frames to. The ring's
  // descriptor travels with this frame.
  kOfferRing,
  // Says that all later frames are in the ring that the receiver has offered.
  kUseRing,
  // Says that the sender has made room in that ring. It needs no handling.
  kRingHasRoom,
  // Asks for a kConfirmed with the same `id`.
  kConfirm,
  // Says that the sender has handled every frame before kConfirm `id`.
  kConfirmed,

  // Reference counting: see agent/reference_counter.h.
  //
  // Borrower to owner: the sender has received references[0] from rank
  // `detail`.
  kAcquire,
  // Owner to borrower: the reference passed on under pin `id` has been counted.
  kUnpin,
  // Borrower to owner: the sender has dropped one reference to value `id`.
  kRelease,

  // News that floods the job: see agent/membership.h.
  //
  // Says that rank `id` is lost, for the reason encoded in the body.
  kPeerLost,
  // The body is the Tally of those that have dealt with the losses of epoch
  // `id`.
  kLossReport,
  // The body is the Tally of those that are idle in a round of epoch `id`.
  // `detail` is twice the round's number, plus 1 if any of them had been busy.
  kIdleReport,

  // Shutdown: see agent/shutdown.cc.
  //
  // Says that the sender has shut down. `detail` is 1 if it was in the orderly
  // way, after all calls had ended.
  kShutdown,

  // Flow control: see agent/flow_control.h.
  //
  // Gives `detail` bytes back to the receiver's window `credit.window`.
  kCredit,
};

// These return whether frames of `kind` are for ReferenceCounter, and whether
// they are for Membership.
inline bool CountsReferences(Kind kind) {
  return kind >= Kind::kAcquire && kind <= Kind::kRelease;
}
inline bool IsNews(Kind kind) {
  return kind >= Kind::kPeerLost && kind <= Kind::kIdleReport;
}

// The windows of flow control are numbered. Requests use the one for their
// nesting depth, from 0 to kMaxDepth, and replies the last.
inline constexpr uint16_t kMaxDepth = 3;
inline constexpr uint16_t kReplyWindow = kMaxDepth + 1;

// What a request or reply has taken from one of its sender's windows.
struct Credit {
  uint16_t window = 0;
  uint32_t bytes = 0;  // Zero for a frame that needs no credit.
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
  // Returns the frame's bytes up to the start of the body, or up to its end if
  // `includes_body`. The rest is sent after them, from its own memory.
  std::string Encode(bool includes_body) const;

  Kind kind = Kind::kRequest;
  uint64_t id = 0;
  uint64_t detail = 0;
  std::string body;
  std::vector<ReferenceEntry> references;
  std::vector<Storage> blobs;
  std::vector<BlobEntry> entries;  // One for each blob.
  Credit credit;

  // If not zero, the parser could not allocate this many bytes, and the frame
  // lacks its body or some of its inline blobs.
  uint64_t unallocated_bytes = 0;
};

// The fixed-size start of every frame.
struct FrameHeader {
  Kind kind;
  uint16_t window;
  uint32_t credit_bytes;
  uint32_t num_blobs;
  uint32_t num_references;
  uint64_t id;
  uint64_t detail;
  uint64_t body_bytes;
};

// Turns a stream of bytes into frames. It does not buffer them: the caller
// writes bytes to destination(), which points into the frame being built, and
// then calls Advance.
//
// It allocates at most `limit` bytes for one frame. A blob that is in the
// sender's pool is left as an empty Storage, for the caller to fill in. If a
// body or a blob cannot be allocated, its bytes are skipped, so that the stream
// stays usable: see Frame::unallocated_bytes.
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

  // Validates `header_`, and allocates the entries.
  absl::Status BeginFrame();

  // Allocates the body, and makes it the destination.
  void BeginBody();

  // Adds the next blob to the frame. If it is inline, allocates it and makes it
  // the destination.
  absl::Status BeginBlob();

  // Has the next `bytes` of the stream discarded, for lack of memory.
  void Skip(uint64_t bytes);

  const size_t limit_;
  const Allocator allocator_;  // For inline blobs.
  FrameHeader header_ = {};
  Frame frame_;                 // The frame being built.
  size_t remaining_bytes_ = 0;  // What `frame_` has not used of `limit_`.

  // The section being read, and its bytes that have yet to arrive.
  Section section_ = Section::kHeader;
  absl::Span<char> destination_ = BytesOf(&header_, 1);

  // The bytes to discard after those of `destination_`, and where they go.
  uint64_t bytes_to_skip_ = 0;
  std::array<char, 1024> skipped_ = {};
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_WIRE_FRAME_H_
