// Differentiable collectives on Variables. The gradients that they yield are
// those of the sum of all the ranks' losses.
//
// Each call blocks until it has its result, and so does its backward step. If
// any rank's backward pass reaches a collective, every rank's must. A pass runs
// collectives in the reverse order of their calls. An operand that carries an
// error, or a wrong argument, fails the group, since the peers would otherwise
// wait for this rank.

#ifndef TANDEM_AUTOGRAD_DDP_COLLECTIVES_H_
#define TANDEM_AUTOGRAD_DDP_COLLECTIVES_H_

#include <cstdint>
#include <vector>

#include "tandem/autograd/variable.h"
#include "tandem/c10d/process_group.h"

namespace tandem::autograd {

// For each rank, its number of rows: indices of a tensor's first dimension. An
// empty list means that all ranks have equally many.
using Rows = std::vector<int64_t>;

// Returns the reduction of all the ranks' `x`. Only the sum and the average
// have derivatives, so any other `op` is an error unless `x` is a constant.
Variable AllReduce(const c10d::ProcessGroup& group, const Variable& x,
                   ReduceOp op = ReduceOp::kSum);

// Returns all the ranks' `x`, concatenated along the first dimension.
Variable AllGather(const c10d::ProcessGroup& group, const Variable& x,
                   const Rows& rows = {});

// Returns this rank's rows of the sum or average of all the ranks' `x`.
Variable ReduceScatter(const c10d::ProcessGroup& group, const Variable& x,
                       ReduceOp op = ReduceOp::kSum);
Variable ReduceScatter(const c10d::ProcessGroup& group, const Variable& x,
                       const Rows& rows, ReduceOp op = ReduceOp::kSum);

// Splits the rows of `x` into one part for each rank, and exchanges them: part
// j of rank i becomes part i of rank j's result. `sent` and `received` give the
// parts' sizes; give both or neither.
Variable AllToAll(const c10d::ProcessGroup& group, const Variable& x,
                  const Rows& sent = {}, const Rows& received = {});

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_DDP_COLLECTIVES_H_
