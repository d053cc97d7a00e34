#include "tandem/c10d/shm/channel/step_barrier.h"

#include "absl/types/span.h"

namespace tandem::c10d::shm {

size_t StepBarrier::MemoryBytes(int ranks) {
  size_t nodes = ranks;
  for (int count = ranks; count > kFanIn;) {
    count = ParentCount(count);
    nodes += count;
  }
  return nodes * sizeof(Node);
}

StepBarrier::StepBarrier(std::byte* memory, int rank, int ranks)
    : rank_(rank),
      ranks_(ranks),
      leaves_(reinterpret_cast<Node*>(memory)),
      top_(leaves_),
      top_count_(ranks),
      own_top_index_(ranks > kFanIn ? -1 : rank) {
  while (top_count_ > kFanIn) {
    top_ += top_count_;
    top_count_ = ParentCount(top_count_);
  }
  next_to_poll_ = top_count_;
}

void StepBarrier::Climb(uint64_t step) const {
  // Stands for signatures that differ. No collective has this kind.
  constexpr Signature kDisagreement = {.kind = OpKind::kBatch};
  absl::Span<Node> level(leaves_, ranks_);
  for (size_t index = rank_; level.data() != top_;) {
    index /= kFanIn;
    const absl::Span<Node> children = level.subspan(index * kFanIn, kFanIn);
    level = {level.end(),
             static_cast<size_t>(ParentCount(static_cast<int>(level.size())))};
    Node& parent = level[index];
    if (parent.arrivals.fetch_add(1) + 1 < std::ssize(children)) return;
    // No child arrives again until the whole step has passed.
    parent.arrivals.store(0, std::memory_order_relaxed);

    Signature signature = children[0].messages[step % kPipelineDepth].signature;
    SendPlan plan;
    for (const Node& child : children) {
      const StepMessage& posted = child.messages[step % kPipelineDepth];
      if (posted.signature != signature) signature = kDisagreement;
      plan.Merge(posted.plan);
    }
    Publish(parent.messages[step % kPipelineDepth], step, signature, plan);
  }
}

}  // namespace tandem::c10d::shm
