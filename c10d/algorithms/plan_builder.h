#ifndef TANDEM_C10D_ALGORITHMS_PLAN_BUILDER_H_
#define TANDEM_C10D_ALGORITHMS_PLAN_BUILDER_H_

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "tandem/c10d/algorithms/plan.h"
#include "tandem/c10d/algorithms/topology.h"

namespace tandem::c10d::algorithms {

// Appends steps to a Plan. It reuses its memory from one plan to the next.
//
// Thread-compatible.
class PlanBuilder {
 public:
  // Messages that have been posted and not yet awaited.
  struct Pending {
    std::vector<uint32_t> steps;
    // The copies, as (from, to), that take packed messages apart.
    std::vector<std::pair<Region, Region>> unpacking;
  };

  Plan& plan() { return plan_; }

  // Starts a new, empty plan.
  void Clear();

  // Returns `bytes` of scratch memory, aligned to a cache line, from the buffer
  // that the last StartScratch or SelectScratch named, or else from the first.
  Region NewScratch(size_t bytes);

  // StartScratch makes all of scratch buffer `index` free again. SelectScratch
  // keeps what has been taken from it.
  void StartScratch(int index);
  void SelectScratch(int index) { scratch_index_ = index; }

  // Send and Receive post the messages that carry `pieces`, and add them to
  // `pending`. Both sides must list pieces of the same sizes. Small pieces are
  // packed into one message, and large ones travel alone, so as not to be
  // copied.
  void Send(int peer, absl::Span<const Region> pieces, Pending& pending);
  void Receive(int peer, absl::Span<const Region> pieces, Pending& pending);

  // Waits for `pending`, unpacks it, and leaves it empty.
  void Await(Pending& pending);

  void Copy(Region from, Region to);
  void Reduce(absl::Span<const Region> operands, Region result,
              kernels::ReductionStage stage);

  // Posts a header to each other member of `team`, and then the receive of one
  // from each. `to` has the payloads by member, or is empty if there are none.
  void PostHeaders(const Topology::Team& team, absl::Span<const Region> to);

  // Checks the headers of the last PostHeaders. `from` says where their
  // payloads go, or is empty if there are none.
  void MergeHeaders(absl::Span<const Region> from);

  // Passes what the top level has concluded down to the spares, with `payload`,
  // and ends the agreement. `teams` are all of this rank's.
  void Conclude(absl::Span<const Topology::Team> teams, Region payload);

  // Adds an agreement in which the headers carry no payload.
  //
  // If all ranks are in one team, sends that come next do not wait for it. The
  // headers are ahead of them on every link, so they get through even if the
  // ranks disagree and nobody receives the rest.
  void AgreeWithoutPayload(const Topology& topology,
                           absl::Span<const Topology::Team> teams);

  // Adds the steps of the agreement that AgreeWithoutPayload has put off, if
  // any. Every step but a send does so first, and so must the end of a plan.
  void FinishAgreement();

 private:
  // Appends `step`, and returns its number.
  uint32_t Add(const Step& step);

  // Appends `step`, with `operands`.
  void AddWithOperands(Step step, absl::Span<const Region> operands);

  Plan plan_;
  int scratch_index_ = 0;
  std::vector<size_t> scratch_in_use_;  // By scratch buffer.
  // The receives of the last PostHeaders, as (member index, step).
  std::vector<std::pair<int, uint32_t>> header_receives_;
  bool has_put_off_agreement_ = false;
};

}  // namespace tandem::c10d::algorithms

#endif  // TANDEM_C10D_ALGORITHMS_PLAN_BUILDER_H_
