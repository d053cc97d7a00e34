#ifndef TANDEM_ALLOCATOR_STREAMS_STREAM_ORDER_H_
#define TANDEM_ALLOCATOR_STREAMS_STREAM_ORDER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "tandem/core/device.h"

namespace tandem::allocator {

// The work that one stream had queued on a block when the block was freed.
struct PendingUse {
  uint64_t stream_id;
  // Becomes ready when that work has finished.
  Event end;
  // Whether the block's next owner can wait for `end` on the device. If not,
  // the block is withheld until `end` is ready.
  bool awaitable = true;
};
using PendingUses = absl::InlinedVector<PendingUse, 1>;

// Returns whether all of `uses` have finished. Does not block.
bool AllDone(const PendingUses& uses);

// Tracks the work that must finish before freed bytes may be used again.
//
// Freed bytes are safe at once on the stream that used them, and on another
// stream after that stream has waited for their pending uses. Uses are kept by
// address, so they follow the bytes however Ranges splits and merges them.
// Nothing here touches memory or blocks the host.
//
// Thread-compatible: the caching allocator calls it under its lock.
class StreamOrder {
 public:
  // Returns whether no use is recorded on any bytes.
  bool empty() const { return spans_.empty(); }

  // Records `uses` on the freed bytes [begin, end), which must have none
  // recorded.
  void AddUses(size_t begin, size_t end, PendingUses uses);

  // Hands the bytes [begin, end) to a stream. Returns the events that the
  // stream must wait for: those of other streams' unfinished uses. The stream's
  // own order then stands in for the bytes' uses, so they are forgotten.
  std::vector<Event> AcquireForStream(size_t begin, size_t end,
                                      uint64_t stream_id);

  // Forgets the spans of bytes whose uses have all finished.
  void ForgetFinished();

  // Returns whether a use is recorded on any byte of [begin, end). A finished
  // use counts until it is forgotten.
  bool HasUses(size_t begin, size_t end) const;

  // Calls `visit(run_begin, run_end)` for each longest run within [begin, end)
  // on which no use is recorded.
  void ForEachUnused(size_t begin, size_t end,
                     absl::FunctionRef<void(size_t, size_t)> visit) const;

  // Calls `visit(size, uses)` for each span of bytes that has uses recorded.
  void ForEachPending(
      absl::FunctionRef<void(size_t, const PendingUses&)> visit) const;

 private:
  // Adjacent bytes with the same uses. Their end is the key in `spans_`.
  struct Span {
    size_t begin;
    PendingUses uses;
  };

  // The spans are disjoint and keyed by their end, so upper_bound(begin) finds
  // the first one that can overlap bytes from `begin` on.
  std::map<size_t, Span> spans_;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_STREAMS_STREAM_ORDER_H_
