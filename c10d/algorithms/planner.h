#ifndef TANDEM_C10D_ALGORITHMS_PLANNER_H_
#define TANDEM_C10D_ALGORITHMS_PLANNER_H_

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "tandem/c10d/algorithms/plan.h"  // IWYU pragma: export
#include "tandem/c10d/algorithms/plan_builder.h"
#include "tandem/c10d/algorithms/topology.h"
#include "tandem/c10d/operation.h"

namespace tandem::c10d::algorithms {

// Turns one rank's collectives into Plans. A plan depends only on the topology,
// the rank, and the operation's signature and counts: never on its data, nor on
// an earlier call. The algorithms are:
//
//   small allreduce, reduce, broadcast   whole_tensor.h
//   all-to-all                           a direct exchange with every rank
//   all others                           shares.h
//
// All but all-to-all use only the rank's neighbours. Every reduction combines
// the members of a team in their order, level by level, so an element's result
// is the same on every rank, at any size and in any collective.
//
// Each method returns a plan that is valid until the next call.
// Thread-compatible.
class Planner {
 public:
  // Large tensors are cut into messages of about `message_bytes`, which must be
  // the same on all ranks.
  Planner(std::shared_ptr<const Topology> topology, int rank,
          size_t message_bytes)
      : topology_(std::move(topology)),
        teams_(topology_->TeamsOf(rank)),
        message_bytes_(message_bytes) {}

  const Topology& topology() const { return *topology_; }

  // Returns the whole plan of `operation`, including the agreement.
  const Plan& PlanCollective(const Operation& operation);

  // Returns a plan with no agreement, to follow one that has concluded. An
  // average in it has wide sums.
  const Plan& PlanAfterAgreement(const Operation& operation);

 private:
  // Replaces the builder's plan with the whole plan of `operation`.
  void MakePlan(const Operation& operation);

  // Adds the steps of an all-to-all, after its agreement.
  void AddAllToAll(const Operation& operation);

  const std::shared_ptr<const Topology> topology_;
  const std::vector<Topology::Team> teams_;
  const size_t message_bytes_;
  PlanBuilder builder_;
  // The signature, with no sequence number, of the builder's plan if that is
  // whole.
  std::optional<Signature> shape_of_plan_;
};

}  // namespace tandem::c10d::algorithms

#endif  // TANDEM_C10D_ALGORITHMS_PLANNER_H_
