// Collectives on Variables. Their gradients are those of the sum of all ranks'
// losses.
//
// Each waits for its result, in both directions. Every rank's backward pass
// must reach it if any does, and runs them in the reverse order of their calls.
// An operand or argument with an error fails the group, since the peers would
// wait.

#ifndef TANDEM_AUTOGRAD_DDP_COLLECTIVES_H_
#define TANDEM_AUTOGRAD_DDP_COLLECTIVES_H_

#include <cstdint>
#include <vector>

#include "tandem/autograd/variable.h"
#include "tandem/c10d/process_group.h"

namespace tandem::autograd {

// How many indices of the first dimension go with each rank. Empty means
// equally many.
using Rows = std::vector<int64_t>;

// A reduction other than the sum or average is an error, unless `x` is
// constant.
Variable AllReduce(const c10d::ProcessGroup& group, const Variable& x,
                   ReduceOp op = ReduceOp::kSum);

// Joins the ranks' `x` along the first dimension.
Variable AllGather(const c10d::ProcessGroup& group, const Variable& x,
                   const Rows& rows = {});

// Gives each rank its rows of the sum or average.
Variable ReduceScatter(const c10d::ProcessGroup& group, const Variable& x,
                       ReduceOp op = ReduceOp::kSum);
Variable ReduceScatter(const c10d::ProcessGroup& group, const Variable& x,
                       const Rows& rows, ReduceOp op = ReduceOp::kSum);

// Part j of rank i's rows becomes part i of rank j's. Give both lists or
// neither.
Variable AllToAll(const c10d::ProcessGroup& group, const Variable& x,
                  const Rows& sent = {}, const Rows& received = {});

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_DDP_COLLECTIVES_H_
