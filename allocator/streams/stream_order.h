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

// Work that a stream had queued on a block when the block was freed.
struct PendingUse {
  uint64_t stream_id;
  Event end;
  // Whether the block's next owner can wait for it on the device. If not, the
  // block is withheld until it ends.
  bool awaitable = true;
};
using PendingUses = absl::InlinedVector<PendingUse, 1>;

bool AllDone(const PendingUses& uses);

// The second layer: what must finish before freed bytes are used again.
//
// Bytes are safe at once on the stream that used them, and on another stream
// after it has waited for their pending uses. Uses are kept by address, so they
// follow the bytes however ranges are split and merged. Nothing here touches
// memory or blocks the host.
//
// Thread-compatible.
class StreamOrder {
 public:
  bool empty() const { return spans_.empty(); }

  // Notes the uses of the bytes from `begin` to `end`, which have none noted.
  void Retire(size_t begin, size_t end, PendingUses uses);

  // Hands the bytes to a stream. Returns the events that it must wait for; the
  // stream's own order then stands in for them, so they are forgotten.
  std::vector<Event> Claim(size_t begin, size_t end, uint64_t stream_id);

  void ForgetFinished();

  bool HasUses(size_t begin, size_t end) const;

  // Visits each longest run of the bytes on which no use is noted.
  void ForEachUnused(size_t begin, size_t end,
                     absl::FunctionRef<void(size_t, size_t)> visit) const;

  // Visits the size and uses of each run on which some are noted.
  void ForEachPending(
      absl::FunctionRef<void(size_t, const PendingUses&)> visit) const;

 private:
  struct Span {
    size_t begin;
    PendingUses uses;
  };

  // Disjoint and keyed by their end, so upper_bound finds the first overlap.
  std::map<size_t, Span> spans_;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_STREAMS_STREAM_ORDER_H_
