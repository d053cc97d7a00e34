#include "tandem/c10d/algorithms/planner.h"

#include <algorithm>
#include <array>

#include "tandem/c10d/algorithms/shares.h"
#include "tandem/c10d/algorithms/whole_tensor.h"

namespace tandem::c10d::algorithms {
namespace {

// An all-to-all exchanges with this many peers at once, and has two such
// batches under way. More would only compete for the link, and slow each poll.
constexpr int kAllToAllBatch = 8;

// Returns the region of `buffer`, whose bytes are `whole`, that holds `part`.
Region RegionOf(int buffer, Bytes whole, Bytes part) {
  return {buffer, static_cast<size_t>(part.data() - whole.data()), part.size()};
}

}  // namespace

const Plan& Planner::PlanCollective(const Operation& operation) {
  // Programs repeat their calls, and planning takes a tenth of a small one's
  // time.
  Signature shape = operation.signature;
  shape.sequence = 0;
  if (shape == shape_of_plan_ && shape.uneven == 0) return builder_.plan();
  shape_of_plan_.reset();
  MakePlan(operation);
  shape_of_plan_ = shape;
  return builder_.plan();
}

void Planner::MakePlan(const Operation& operation) {
  builder_.Clear();
  if (SuitsWholeTensor(operation, *topology_)) {
    return AddWholeTensor(operation, *topology_, teams_, builder_);
  }
  builder_.AgreeWithoutPayload(*topology_, teams_);
  const OpKind kind = operation.kind();
  if (kind == OpKind::kAllToAll) {
    AddAllToAll(operation);
  } else if (kind != OpKind::kBarrier && kind != OpKind::kRefused) {
    AddShares(operation, *topology_, teams_, message_bytes_, builder_);
    // With one level there are no partial sums.
    builder_.plan().assumes_no_overflow =
        topology_->levels() > 1 &&
        kernels::MayNeedWideSums(operation.signature.dtype(),
                                 operation.signature.op());
  }
  builder_.FinishAgreement();
}

const Plan& Planner::PlanAfterAgreement(const Operation& operation) {
  shape_of_plan_.reset();
  builder_.Clear();
  builder_.plan().has_wide_sums = true;
  AddShares(operation, *topology_, teams_, message_bytes_, builder_);
  return builder_.plan();
}

void Planner::AddAllToAll(const Operation& operation) {
  const int rank = operation.rank;
  const int ranks = operation.ranks;
  const auto to = [&](int peer) {
    return RegionOf(Region::kInput, operation.input, operation.To(peer));
  };
  const auto from = [&](int peer) {
    return RegionOf(Region::kOutput, operation.output, operation.From(peer));
  };
  // At each distance, a rank sends that far up and receives from that far down,
  // so the two ends of a message are in the same batch.
  std::array<PlanBuilder::Pending, 2> batches;
  for (int first = 1; first < ranks; first += kAllToAllBatch) {
    PlanBuilder::Pending& batch = batches[first / kAllToAllBatch % 2];
    builder_.Await(batch);
    const int end = std::min(first + kAllToAllBatch, ranks);
    for (int distance = first; distance < end; ++distance) {
      const int peer = (rank + distance) % ranks;
      builder_.Send(peer, {to(peer)}, batch);
    }
    for (int distance = first; distance < end; ++distance) {
      const int peer = (rank + ranks - distance) % ranks;
      builder_.Receive(peer, {from(peer)}, batch);
    }
  }
  builder_.Copy(to(rank), from(rank));
}

}  // namespace tandem::c10d::algorithms
