#include "tandem/integrations/pytorch/native/backend/sparse.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <cstdint>
#include <numeric>
#include <vector>

#include "tandem/integrations/pytorch/native/backend/errors.h"
#include "tandem/integrations/pytorch/native/backend/tensors.h"

namespace tandem::pytorch {
namespace {

// Returns how many entries each rank's `tensor` has. Throws on all ranks if the
// tensors differ in shape.
std::vector<int64_t> GatherEntryCounts(Call& call, const at::Tensor& tensor) {
  std::vector<int64_t> header = {tensor._nnz(), tensor.sparse_dim()};
  header.insert(header.end(), tensor.sizes().begin(), tensor.sizes().end());
  const at::Tensor own = at::tensor(header);
  const at::Tensor all = at::empty({call.size(), own.numel()}, at::kLong);
  call.Issue({.kind = TANDEM_ALL_GATHER, .inputs = own, .outputs = all});
  call.work().AwaitSuccess();

  const auto header_of = [&](int rank) {
    return c10::IntArrayRef(
        all.const_data_ptr<int64_t>() + rank * header.size(), header.size());
  };
  std::vector<int64_t> entries;
  for (int rank = 0; rank < call.size(); ++rank) {
    if (header_of(rank).slice(1) != header_of(0).slice(1)) {
      Fail(c10::str("ranks disagree on a sparse tensor: rank 0 has the shape ",
                    header_of(0).slice(2), " with ", header_of(0)[1],
                    " sparse dimensions, and rank ", rank, " has ",
                    header_of(rank).slice(2), " with ", header_of(rank)[1]));
    }
    entries.push_back(header_of(rank)[0]);
  }
  return entries;
}

// Issues a gather of all ranks' `rows` into the tensor that it returns. Rank r
// has `counts[r]` rows.
at::Tensor GatherRows(Call& call, const at::Tensor& rows,
                      std::vector<int64_t> counts) {
  std::vector<int64_t> shape = rows.sizes().vec();
  shape[0] = std::accumulate(counts.begin(), counts.end(), int64_t{0});
  at::Tensor all = at::empty(shape, rows.options());
  for (int64_t& count : counts) {
    if (count > 0) count *= CountOf(all) / shape[0];
  }
  call.Issue({.kind = TANDEM_ALL_GATHER,
              .inputs = rows,
              .outputs = all,
              .output_counts = counts});
  return all;
}

}  // namespace

void AllReduceSparse(Call& call, const at::Tensor& tensor,
                     const c10d::ReduceOp& op) {
  const tandem_reduce_op reduction = ToReduceOp(op, tensor.scalar_type());
  const bool averages = reduction == TANDEM_AVERAGE;
  if (reduction != TANDEM_SUM && !(averages && tensor.is_floating_point())) {
    Fail("a sparse tensor can only be summed or, if it has floats, averaged");
  }
  const c10::NoGradGuard no_grad;
  const at::Tensor own = tensor.coalesce();
  const at::Tensor own_values =
      Premultiplied(own._values(), op, /*in_place=*/false);
  const std::vector<int64_t> entries = GatherEntryCounts(call, own);
  const at::Tensor indices = GatherRows(call, own._indices().t(), entries);
  const at::Tensor values = GatherRows(call, own_values, entries);

  call.work().FinishBy([tensor, indices, values, averages, size = call.size()] {
    const c10::InferenceMode mode(tensor.is_inference());
    const c10::NoGradGuard no_history;
    const at::Tensor sum =
        at::_sparse_coo_tensor_unsafe(indices.t().contiguous(), values,
                                      tensor.sizes(), tensor.options())
            .coalesce();
    if (averages) sum._values().div_(size);
    tensor.copy_(sum);
  });
}

}  // namespace tandem::pytorch
