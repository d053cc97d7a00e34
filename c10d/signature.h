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

enum class Collective : uint8_t {
  kBarrier,
  kBroadcast,
  kAllReduce,
  // Stands in for a call that this rank refused. It moves no data, but takes
  // its turn, so that the rank's next call cannot pair with its peers' last.
  kRefused,
};

std::string_view NameOf(Collective kind);

// What all ranks must agree on for one collective. Fields that its kind does
// not use are zero. It has no padding, so backends send it as it is.
struct Signature {
  DType dtype() const { return static_cast<DType>(dtype_code); }
  ReduceOp op() const { return static_cast<ReduceOp>(op_code); }

  // As "AllReduce #7 (sum of 1024 float32)".
  std::string Describe() const;

  bool operator==(const Signature&) const = default;

  uint64_t sequence = 0;  // How many collectives the group had before this.
  uint64_t count = 0;     // Of elements.
  int32_t root = 0;
  Collective kind = Collective::kBarrier;
  uint8_t dtype_code = 0;
  uint16_t op_code = 0;
};
static_assert(std::has_unique_object_representations_v<Signature>);

// Given each rank's signature, returns FailedPrecondition if they differ. The
// message names the field and each rank's value, and is the same on all ranks.
absl::Status CheckAgreement(absl::Span<const Signature> by_rank);

// As "rank 2" or "ranks 0, 3-7". `ranks` is ascending.
std::string DescribeRanks(absl::Span<const int> ranks);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SIGNATURE_H_
