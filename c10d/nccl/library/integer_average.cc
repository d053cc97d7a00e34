#include "tandem/c10d/nccl/library/integer_average.h"

#include <algorithm>
#include <vector>

#include "tandem/core/device/combine_kernel.h"
#include "tandem/core/status.h"

namespace tandem::c10d::nccl {
namespace {

// Divides the tensor of an allreduce or reduce into a share for each rank, and
// returns the offset in bytes at which each share ends.
std::vector<size_t> ShareEnds(const Operation& operation) {
  const Signature& signature = operation.signature;
  const size_t share =
      (signature.count + operation.ranks - 1) / operation.ranks;
  std::vector<size_t> ends(operation.ranks);
  for (size_t rank = 0; rank < ends.size(); ++rank) {
    ends[rank] = std::min<size_t>((rank + 1) * share, signature.count) *
                 SizeOf(signature.dtype());
  }
  return ends;
}

}  // namespace

bool IntegerAverage::IsNeededFor(const Operation& operation) {
  const Signature& signature = operation.signature;
  return signature.op() == ReduceOp::kAverage &&
         !IsFloatingPoint(signature.dtype()) && operation.ranks > 1 &&
         !operation.input.empty();
}

absl::StatusOr<IntegerAverage> IntegerAverage::Create(
    const Operation& operation, const Allocator& allocator,
    const Stream& stream) {
  const auto step = [&](OpKind kind) {
    Operation result = {operation.signature, operation.rank, operation.ranks};
    result.signature.kind = kind;
    result.signature.uneven = 1;
    return result;
  };
  const bool scatters = operation.kind() == OpKind::kReduceScatter;

  IntegerAverage average;
  Operation& distribute = average.distribute_ = step(OpKind::kAllToAll);
  distribute.input = operation.input;
  distribute.input_ends =
      scatters ? operation.input_ends : ShareEnds(operation);
  const size_t row_bytes = distribute.To(operation.rank).size();
  const size_t all_bytes = row_bytes * operation.ranks;
  TANDEM_ASSIGN_OR_RETURN(average.rows_, allocator.Allocate(all_bytes, stream));
  distribute.output = {static_cast<std::byte*>(average.rows_.data()),
                       all_bytes};
  average.averages_ =
      scatters ? operation.output : distribute.output.first(row_bytes);

  Operation& collect = average.collect_ =
      step(operation.kind() == OpKind::kReduce ? OpKind::kGather
                                               : OpKind::kAllGather);
  // A reduce-scatter has nothing to collect, so its last step moves no bytes.
  if (!scatters) {
    collect.input = average.averages_;
    collect.output = operation.output;
    collect.output_ends = distribute.input_ends;
  }
  return average;
}

absl::Status IntegerAverage::AverageRows() {
  has_averaged_rows_ = true;
  if (averages_.empty()) return absl::OkStatus();
  const DType dtype = distribute_.signature.dtype();
  const auto type = static_cast<tandem::internal::CombineParams::Type>(dtype);
  const auto count = static_cast<int64_t>(averages_.size() / SizeOf(dtype));
  return rows_.stream().impl()->Combine(
      {.out = {.data = averages_.data(), .type = type, .strides = {1}},
       .terms = {{.data = rows_.data(), .type = type}},
       .ndim = 1,
       .shape = {count},
       .count = count,
       .averaged_rows = distribute_.ranks});
}

}  // namespace tandem::c10d::nccl
