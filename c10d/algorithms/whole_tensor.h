// The algorithm for a small allreduce, reduce or broadcast. At each level, the
// members of a team send each other the whole tensor, or their whole partial
// result. It takes one message's time for each level, which is the least that
// the agreement alone takes, and its data travels in the agreement's headers.

#ifndef TANDEM_C10D_ALGORITHMS_WHOLE_TENSOR_H_
#define TANDEM_C10D_ALGORITHMS_WHOLE_TENSOR_H_

#include "absl/types/span.h"
#include "tandem/c10d/algorithms/plan_builder.h"
#include "tandem/c10d/algorithms/topology.h"
#include "tandem/c10d/operation.h"

namespace tandem::c10d::algorithms {

// Returns whether this algorithm should run `operation`.
bool SuitsWholeTensor(const Operation& operation, const Topology& topology);

// Adds all the steps of `operation`, including the agreement. `teams` are those
// of its rank.
void AddWholeTensor(const Operation& operation, const Topology& topology,
                    absl::Span<const Topology::Team> teams,
                    PlanBuilder& builder);

}  // namespace tandem::c10d::algorithms

#endif  // TANDEM_C10D_ALGORITHMS_WHOLE_TENSOR_H_
