// The Signature of an operation, and the check that all ranks have issued the
// same collective.

#ifndef TANDEM_C10D_SIGNATURE_H_
#define TANDEM_C10D_SIGNATURE_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/core/dtype.h"
#include "tandem/core/reduce_op.h"

namespace tandem::c10d {

using ::tandem::ReduceOp;

// The kinds of operation, named after the methods of ProcessGroup. The order
// matters: code compares kinds with <, and the values are sent to peers.
enum class OpKind : uint8_t {
  kBarrier,
  kBroadcast,
  kAllReduce,
  kReduce,
  kAllGather,
  kGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
  // Stands in for a collective that this rank refused, as for a bad argument.
  // It moves no data but takes a sequence number, so that this rank's next
  // collective cannot be paired with the one that its peers did issue.
  kRefused,
  // The remaining kinds are not collectives, and involve only the ranks that
  // they name.
  kSend,
  kRecv,
  kBatch,
};

// Returns the name of `kind` for messages, such as "AllReduce".
std::string_view NameOf(OpKind kind);

constexpr bool IsCollective(OpKind kind) { return kind < OpKind::kSend; }

// Returns whether `kind` combines the ranks' elements with a ReduceOp.
constexpr bool Reduces(OpKind kind) {
  return kind == OpKind::kAllReduce || kind == OpKind::kReduce ||
         kind == OpKind::kReduceScatter;
}

// What all ranks must agree on for one collective. Fields that its kind does
// not use are zero. A send, receive or batch has only `sequence` and `kind`.
// The struct has no padding, so backends send its bytes as they are.
struct Signature {
  DType dtype() const { return static_cast<DType>(dtype_code); }
  ReduceOp op() const { return static_cast<ReduceOp>(op_code); }

  // Returns whether ranks that agree have equal signatures. That is false only
  // for an all-to-all with counts: see `count`.
  bool is_shared() const { return uneven == 0 || kind != OpKind::kAllToAll; }

  // Returns text such as "AllReduce #7 (sum of 1024 float32)".
  std::string Describe() const;

  bool operator==(const Signature&) const = default;

  // For a collective, how many collectives the group had before it. For any
  // other operation, how many such operations this rank had before it.
  uint64_t sequence = 0;

  // The number of elements that go from one rank to another. If `uneven` is
  // set, it is a digest of all the counts instead. In an all-to-all no rank
  // knows all the counts, so each has a different digest, and the digests add
  // up to zero if the ranks agree.
  uint64_t count = 0;

  int32_t root = 0;
  OpKind kind = OpKind::kBarrier;
  uint8_t dtype_code = 0;  // A DType.
  uint8_t op_code = 0;     // A ReduceOp.
  uint8_t uneven = 0;      // 1 if `count` is a digest, and otherwise 0.
};
static_assert(std::has_unique_object_representations_v<Signature>);

// Compares the signatures of all ranks, and returns FailedPrecondition if they
// disagree. The message names the field and each rank's value, and is the same
// on all ranks. The error blames the ranks in the minority.
absl::Status CheckAgreement(absl::Span<const Signature> by_rank);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SIGNATURE_H_
