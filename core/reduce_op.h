#ifndef TANDEM_CORE_REDUCE_OP_H_
#define TANDEM_CORE_REDUCE_OP_H_

#include <array>
#include <cstddef>
#include <string_view>

#include "tandem/core/dtype.h"

namespace tandem {

// How a reduction combines the corresponding elements of its inputs.
//
// A sum or product of integers wraps on overflow. An average of any type does
// not overflow, even if the sum of its inputs would; that of integers is
// rounded towards zero. Min and max propagate NaN. For bool, sum and max mean
// "or"; product and min mean "and".
enum class ReduceOp {
  kSum,
  kAverage,
  kProduct,
  kMin,
  kMax,
  kBitAnd,
  kBitOr,
  kBitXor
};

// Returns a name such as "sum", or "invalid" if `op` is not an enumerator.
constexpr std::string_view NameOf(ReduceOp op) {
  constexpr std::array<std::string_view, 8> kNames = {
      "sum", "average", "product", "min",
      "max", "bit-and", "bit-or",  "bit-xor"};
  const auto index = static_cast<size_t>(op);
  return index < kNames.size() ? kNames[index] : "invalid";
}

// Returns whether `op` can be applied to `dtype`. Floating-point types have no
// bitwise reductions, and bool has no average.
constexpr bool IsDefinedFor(ReduceOp op, DType dtype) {
  const ReduceOp last =
      IsFloatingPoint(dtype) ? ReduceOp::kMax : ReduceOp::kBitXor;
  return op >= ReduceOp::kSum && op <= last &&
         !(op == ReduceOp::kAverage && dtype == DType::kBool);
}

}  // namespace tandem

#endif  // TANDEM_CORE_REDUCE_OP_H_
