#ifndef TANDEM_AUTOGRAD_DDP_OPTIMIZER_SHARD_REDUCER_H_
#define TANDEM_AUTOGRAD_DDP_OPTIMIZER_SHARD_REDUCER_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/autograd/ddp/optimizer/staging_ring.h"
#include "tandem/autograd/ddp/reducer/metadata_collectives.h"
#include "tandem/autograd/graph/leaf.h"
#include "tandem/autograd/variable.h"
#include "tandem/c10d/process_group.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd::ddp {

// Consecutive rows of a parameter, along its dimension 0, that one collective
// carries. Its elements are divided evenly among the ranks, in order of rank,
// and the run that a rank gets is its shard.
struct Piece {
  // Returns this rank's shard of `whole`, which has the piece's elements.
  Tensor ShardOf(const Tensor& whole) const {
    return *whole.Reshape({whole.numel()})
                ->Slice(0, shard_begin, shard_begin + shard_size);
  }

  Tensor rows;        // A view of the parameter.
  int64_t first_row;  // Where that starts in the parameter.

  std::vector<int64_t> counts;  // The size of each rank's shard.

  // Where this rank's shard starts among the elements of `rows`, and its size.
  int64_t shard_begin;
  int64_t shard_size;
};

// Owns the gradients of a list of parameters, and leaves each rank only its
// shards of their averages. No rank ever holds a whole model's gradients: each
// piece is computed into a StagingRing in the group's memory and
// reduce-scattered from there, while the pass goes on.
//
// In each backward pass, every rank issues the same collectives in the same
// order:
//
//   1. A reduce-scatter for each piece, parameter by parameter in `order_`. A
//      gradient that comes before its turn is held until then. One that never
//      comes counts as zeros.
//   2. A maximum over each gradient's Usage.
//   3. The reduce-scatters again for each gradient that was late on any rank.
//   4. In the first pass only, a broadcast of the order in which rank 0's
//      gradients came. It replaces `order_`, which starts as the list reversed.
//
// Any error fails the group. Thread-compatible, except that a pass which
// overlaps another is detected and fails. The leaves of one pass may call in
// from several threads.
class ShardReducer : public std::enable_shared_from_this<ShardReducer> {
 public:
  // Lays out the pieces, and takes the gradients over. It issues no collective.
  static absl::StatusOr<std::shared_ptr<ShardReducer>> Create(
      const c10d::ProcessGroup& group, const MetadataCollectives& metadata,
      const Variables& parameters, size_t piece_bytes);

  ShardReducer(c10d::ProcessGroup group, MetadataCollectives metadata,
               std::vector<std::vector<Piece>> pieces, Storage staging);

  const std::vector<Piece>& pieces(size_t index) const {
    return pieces_[index];
  }

  // Returns this rank's shard of the averaged gradient for each piece, or none
  // if no rank has produced the gradient since it was cleared.
  const std::vector<Tensor>& shards(size_t index) const {
    return gradients_[index].shards;
  }

  // Fails if a pass is running, or if one has failed.
  absl::Status CheckIdle() const;

 private:
  // What this rank did with a gradient in the current pass: nothing, gave it a
  // value in time, or added to it after its turn. The ranks' values are
  // combined with max, so their order matters.
  enum Usage : int64_t { kUnused, kUsed, kLate };

  // One parameter's gradient. It is the GradientOwner of that parameter's leaf.
  struct Gradient final : GradientOwner {
    Gradient(ShardReducer& owner, size_t position)
        : reducer(owner), index(position) {}

    absl::Status Expect(engine::Pass& pass) override;
    absl::Status Add(engine::Pass& pass, const Tensor& gradient) override;
    absl::Status Add(engine::Pass& pass,
                     const internal::DeferredGradient& gradient) override;
    std::optional<Tensor> grad() override { return std::nullopt; }
    void Clear() override;

    ShardReducer& reducer;
    const size_t index;

    // By piece. They are allocated at the gradient's turn and freed by Clear,
    // so that they can share memory with the activations.
    std::vector<Tensor> shards;

    // The sum of what this rank has produced and not yet staged.
    std::optional<internal::DeferredGradient> held;

    Usage usage = kUnused;
    bool has_had_turn = false;    // In the current pass.
    bool has_new_shards = false;  // Whether the current pass allocated them.
  };

  // Makes `pass` the current one if it is not yet, with a final callback that
  // calls FinishPass. Fails if another pass is running.
  absl::Status TrackPass(engine::Pass& pass);

  // Gives the next gradients in `order_` their turn, up to the first that has
  // not come. With `is_end_of_pass`, that does not stop it.
  absl::Status TakeTurns(bool is_end_of_pass);

  // Stages what `gradient` holds, or zeros, and issues its reduce-scatters.
  // They add to the shards if there are any, and otherwise set new ones.
  absl::Status Scatter(Gradient& gradient);

  // Issues the rest of the pass's collectives, and waits for all of them.
  absl::Status FinishPass();

  const c10d::ProcessGroup group_;
  const MetadataCollectives metadata_;
  const std::vector<std::vector<Piece>> pieces_;  // By parameter.

  // Held while a leaf adds or clears a gradient, which may change any member
  // below.
  Mutex leaf_mutex_;

  StagingRing ring_;

  // By parameter. A deque, because the leaves point to its elements.
  std::deque<Gradient> gradients_;

  std::vector<int64_t> order_;
  size_t num_turns_ = 0;  // How many of `order_` have had theirs in this pass.

  // The order in which the gradients came, until the first pass has ended.
  std::optional<std::vector<int64_t>> arrivals_ = std::vector<int64_t>();

  std::atomic<const engine::Pass*> pass_ = nullptr;  // The one that is running.
  absl::Status failure_;  // The first error of a pass.
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_OPTIMIZER_SHARD_REDUCER_H_
