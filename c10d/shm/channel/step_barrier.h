#ifndef TANDEM_C10D_SHM_CHANNEL_STEP_BARRIER_H_
#define TANDEM_C10D_SHM_CHANNEL_STEP_BARRIER_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "tandem/c10d/shm/channel/cache_line.h"
#include "tandem/c10d/signature.h"

namespace tandem::c10d::shm {

// How many messages and buffers each rank cycles through: see Channel.
inline constexpr uint64_t kPipelineDepth = 4;

// How a rank makes its input available in a collective. The plans of all ranks,
// merged, decide how many steps the collective takes.
struct SendPlan {
  // Makes this the plan that covers both itself and `other`.
  void Merge(SendPlan other) {
    pieces = std::max<uint32_t>(pieces, other.pieces);
    is_staged |= other.is_staged;
    is_pooled |= other.is_pooled;
  }

  // Into how many pieces the longest part of the input is cut.
  uint32_t pieces : 30 = 0;
  // Whether the rank copies its input to shared buffers, a piece in each step.
  uint32_t is_staged : 1 = 0;
  // Whether its peers access the input in place, in the rank's pool.
  uint32_t is_pooled : 1 = 0;
};

// What one rank posts in one step of a collective. The ready flag, the
// signature and a tiny payload share one cache line, so a small collective
// moves only one line in each direction.
struct alignas(kCacheLinePair) StepMessage {
  // The ready flag: the low bits of the step's number plus one, so that zeroed
  // memory holds no posted step. Storing it publishes the other fields and the
  // rank's buffers.
  std::atomic<uint32_t> stamp;
  SendPlan plan;
  // The collective that the rank is running.
  Signature signature;
  // Free for the algorithm to use, for a tiny tensor or for its own metadata.
  alignas(8) std::array<std::byte, 32> payload;
};
static_assert(offsetof(StepMessage, payload) + sizeof(StepMessage::payload) ==
              kCacheLine);

// The barrier that ends each step of a collective. As it passes, every rank
// learns whether all posted the same signature, and their merged SendPlan.
//
// If every rank read every peer's message, a step would move N squared cache
// lines. So the messages are the leaves of a combining tree. Each inner node
// has up to kFanIn children and counts their arrivals. The rank that arrives
// last merges their messages into the node's own, and goes on to the node's
// parent. No rank waits on the way up, so none depends on a peer doing more
// than posting. The top level has at most kFanIn nodes, and all ranks poll
// those. In a group of up to kFanIn ranks, the leaves are the top level.
//
// Layout: an array of Node, level by level from the leaves. All zeros is the
// initial state.
//
// Thread-compatible. Each rank has its own StepBarrier over the same memory.
class StepBarrier {
 public:
  // The most messages that a rank reads on one level of the tree.
  static constexpr int kFanIn = 8;

  // Returns the size of the shared memory for a group of `ranks` ranks.
  static size_t MemoryBytes(int ranks);

  StepBarrier(std::byte* memory, int rank, int ranks);

  // Returns the message of `rank` for `step`.
  StepMessage& message(int rank, uint64_t step) const {
    return leaves_[rank].messages[step % kPipelineDepth];
  }

  // Returns whether `message` has been published for `step`.
  static bool IsPosted(const StepMessage& message, uint64_t step) {
    return message.stamp.load() == StampOf(step);
  }

  // Publishes this rank's message for `step`. All ranks must have arrived at
  // the step before. The last store is only a release, so the caller needs a
  // fence before it looks for sleepers.
  void Arrive(uint64_t step, const Signature& signature, SendPlan plan) {
    next_to_poll_ = 0;
    Publish(message(rank_, step), step, signature, plan);
    if (top_ != leaves_) Climb(step);
  }

  // Returns whether all ranks have arrived at `step`, as this rank must have.
  // Their writes before they arrived are then visible to this rank.
  bool AllArrived(uint64_t step) {
    while (next_to_poll_ < top_count_ &&
           (next_to_poll_ == own_top_index_ ||
            IsPosted(TopMessage(next_to_poll_, step), step))) {
      ++next_to_poll_;
    }
    return next_to_poll_ == top_count_;
  }

  // Returns the merged plan of all ranks for `step`, or nullopt if their
  // signatures are not all equal. `signature` and `plan` are this rank's.
  // Requires AllArrived(step).
  std::optional<SendPlan> MergedPlan(uint64_t step, const Signature& signature,
                                     SendPlan plan) const {
    for (int index = 0; index < top_count_; ++index) {
      if (index == own_top_index_) continue;
      const StepMessage& other = TopMessage(index, step);
      if (other.signature != signature) return std::nullopt;
      plan.Merge(other.plan);
    }
    return plan;
  }

 private:
  // A rank, or an inner node of the tree.
  struct Node {
    std::array<StepMessage, kPipelineDepth> messages;
    // How many of an inner node's children have arrived at the current step.
    alignas(kCacheLinePair) std::atomic<int> arrivals;
  };

  static uint32_t StampOf(uint64_t step) {
    return static_cast<uint32_t>(step + 1);
  }

  // Returns the number of nodes on the level above one of `count` nodes.
  static int ParentCount(int count) { return (count + kFanIn - 1) / kFanIn; }

  static void Publish(StepMessage& message, uint64_t step,
                      const Signature& signature, SendPlan plan) {
    message.plan = plan;
    message.signature = signature;
    // Use a release store, not a sequentially consistent one, which is an
    // atomic exchange on x86. A plain store reaches the cache along with the
    // stores above. An exchange would wait for them, and a polling peer would
    // take the cache line away in between.
    message.stamp.store(StampOf(step), std::memory_order_release);
  }

  // Counts this rank's arrival at its parent, and publishes the message of each
  // ancestor at which it is the last to arrive.
  void Climb(uint64_t step) const;

  const StepMessage& TopMessage(int index, uint64_t step) const {
    return top_[index].messages[step % kPipelineDepth];
  }

  const int rank_;
  const int ranks_;
  Node* const leaves_;  // Indexed by rank.
  // The nodes of the top level.
  Node* top_;
  int top_count_;
  // This rank if the leaves are the top level, and otherwise -1. A rank avoids
  // reading its own message, whose cache line may have moved to a peer.
  int own_top_index_;
  // All top nodes below this one are known to have posted the current step.
  int next_to_poll_;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_CHANNEL_STEP_BARRIER_H_
