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
  // Stands in for a collective that this rank refused. It moves no data, but
  // takes its turn, so that the rank's next cannot pair with its peers' last.
  kRefused,
  // The rest are no collectives, and concern only the ranks that they name.
  kSend,
  kRecv,
  kBatch,
};

std::string_view NameOf(OpKind kind);

constexpr bool IsCollective(OpKind kind) { return kind < OpKind::kSend; }

constexpr bool Reduces(OpKind kind) {
  return kind == OpKind::kAllReduce || kind == OpKind::kReduce ||
         kind == OpKind::kReduceScatter;
}

// What all ranks must agree on for one collective. Fields that its kind does
// not use are zero. It has no padding, so backends send it as it is.
struct Signature {
  DType dtype() const { return static_cast<DType>(dtype_code); }
  ReduceOp op() const { return static_cast<ReduceOp>(op_code); }

  // Whether ranks that agree have equal signatures. See `count`.
  bool is_shared() const { return uneven == 0 || kind != OpKind::kAllToAll; }

  // As "AllReduce #7 (sum of 1024 float32)".
  std::string Describe() const;

  bool operator==(const Signature&) const = default;

  // How many collectives the group had before this; or how many other
  // operations this rank had.
  uint64_t sequence = 0;
  // The elements that go from one rank to another. If those are `uneven`, a
  // digest of the counts. In an all-to-all no rank knows them all, so there the
  // ranks' digests add up to zero instead.
  uint64_t count = 0;
  int32_t root = 0;
  OpKind kind = OpKind::kBarrier;
  uint8_t dtype_code = 0;
  uint8_t op_code = 0;
  uint8_t uneven = 0;
};
static_assert(std::has_unique_object_representations_v<Signature>);

// Given each rank's signature, returns FailedPrecondition if they disagree. The
// message names the field and each rank's value, and is the same on all ranks.
absl::Status CheckAgreement(absl::Span<const Signature> by_rank);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SIGNATURE_H_
