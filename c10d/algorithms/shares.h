// The algorithm for large tensors, and for all collectives in which each rank
// has a part. It is a direct exchange within a block or a host, and recursive
// halving and doubling above that.
//
// The data goes up the levels of the Topology, where each team divides it into
// shares, and comes down again. The collectives differ only in what happens on
// the way:
//
//                   going up, an owner gets        coming down, it gives
//   AllReduce       all members' data, to reduce   its share to all members
//   Reduce          the same                       its share to the root's side
//   ReduceScatter   the same                       its spares their own parts
//   Broadcast       the data of the root's side    its share to all members
//   Scatter         the same                       its spares their own parts
//   AllGather       its spares' own parts          its share to all members
//   Gather          the same                       its share to the root's side
//
// Little data thus reaches the higher levels, which on hybrid are the ones that
// cross the network. The data is cut into chunks that follow each other through
// these stages, so that transfers and reductions overlap, a reduction finds its
// operands in the cache, and scratch memory is bounded.

#ifndef TANDEM_C10D_ALGORITHMS_SHARES_H_
#define TANDEM_C10D_ALGORITHMS_SHARES_H_

#include "absl/types/span.h"
#include "tandem/c10d/algorithms/plan_builder.h"
#include "tandem/c10d/algorithms/topology.h"
#include "tandem/c10d/operation.h"

namespace tandem::c10d::algorithms {

// Adds the steps of `operation` that follow its agreement. `teams` are those of
// its rank. It must be of one of the kinds above. `share_bytes` is for Chunks.
void AddShares(const Operation& operation, const Topology& topology,
               absl::Span<const Topology::Team> teams, size_t share_bytes,
               PlanBuilder& builder);

}  // namespace tandem::c10d::algorithms

#endif  // TANDEM_C10D_ALGORITHMS_SHARES_H_
