#include "tandem/autograd/ddp/optimizer/shard_reducer.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "tandem/autograd/graph/variable_access.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

using internal::DeferredGradient;

// The staging ring holds this many of the largest piece.
constexpr size_t kPiecesInRing = 4;

// Cuts `value` into pieces of nearly equal size.
std::vector<Piece> CutIntoPieces(const c10d::ProcessGroup& group,
                                 const Tensor& value, size_t piece_bytes) {
  const int64_t rows = value.ndim() == 0 ? 1 : value.shape()[0];
  const int64_t count = std::max<int64_t>(
      std::min<int64_t>((value.nbytes() + piece_bytes - 1) / piece_bytes, rows),
      1);
  std::vector<Piece> pieces(count);
  for (int64_t i = 0; i < count; ++i) {
    Piece& piece = pieces[i];
    piece.first_row = rows * i / count;
    piece.rows = count == 1
                     ? value
                     : *value.Slice(0, piece.first_row, rows * (i + 1) / count);
    const auto shard_begin = [&](int rank) {
      return piece.rows.numel() * rank / group.size();
    };
    for (int rank = 0; rank < group.size(); ++rank) {
      piece.counts.push_back(shard_begin(rank + 1) - shard_begin(rank));
    }
    piece.shard_begin = shard_begin(group.rank());
    piece.shard_size = piece.counts[group.rank()];
  }
  return pieces;
}

}  // namespace

absl::StatusOr<std::shared_ptr<ShardReducer>> ShardReducer::Create(
    const c10d::ProcessGroup& group, const MetadataCollectives& metadata,
    const Variables& parameters, size_t piece_bytes) {
  std::vector<std::vector<Piece>> pieces;
  size_t largest_bytes = 0;
  for (const Variable& parameter : parameters) {
    pieces.push_back(CutIntoPieces(group, parameter.value(), piece_bytes));
    for (const Piece& piece : pieces.back()) {
      largest_bytes = std::max(largest_bytes, piece.rows.nbytes());
    }
  }
  TANDEM_ASSIGN_OR_RETURN(Storage staging, group.allocator().Allocate(
                                               kPiecesInRing * largest_bytes));
  auto reducer = std::make_shared<ShardReducer>(
      group, metadata, std::move(pieces), std::move(staging));
  for (Gradient& gradient : reducer->gradients_) {
    // The pointer to the owner shares ownership of the reducer, so a leaf that
    // is calling its owner keeps the reducer alive.
    Leaf& leaf = *VariableAccess::LeafOf(parameters[gradient.index]);
    const auto earlier = leaf.SetOwner({reducer, &gradient});
    TANDEM_RETURN_IF_ERROR(Annotate(earlier.status(), leaf.name()));
    if (*earlier) gradient.held = DeferredGradient::Of(**earlier);
  }
  return reducer;
}

ShardReducer::ShardReducer(c10d::ProcessGroup group,
                           MetadataCollectives metadata,
                           std::vector<std::vector<Piece>> pieces,
                           Storage staging)
    : group_(std::move(group)),
      metadata_(std::move(metadata)),
      pieces_(std::move(pieces)),
      ring_(std::move(staging)),
      order_(pieces_.size()) {
  std::iota(order_.rbegin(), order_.rend(), 0);
  for (size_t i = 0; i < pieces_.size(); ++i) gradients_.emplace_back(*this, i);
}

absl::Status ShardReducer::CheckIdle() const {
  if (pass_ == nullptr) return failure_;
  return FailedPrecondition("a backward pass is still running");
}

absl::Status ShardReducer::Gradient::Expect(engine::Pass& pass) {
  return reducer.TrackPass(pass.outermost());
}

absl::Status ShardReducer::Gradient::Add(engine::Pass& pass,
                                         const Tensor& gradient) {
  return Add(pass, DeferredGradient::Of(gradient));
}

absl::Status ShardReducer::Gradient::Add(engine::Pass& pass,
                                         const DeferredGradient& gradient) {
  TANDEM_RETURN_IF_ERROR(Expect(pass));
  const MutexLock lock(reducer.leaf_mutex_);
  if (held) {
    held->Append(gradient);
  } else {
    held = gradient;
  }
  if (usage == kUnused && reducer.arrivals_) {
    reducer.arrivals_->push_back(index);
  }
  usage = has_had_turn ? kLate : kUsed;
  return reducer.TakeTurns(/*is_end_of_pass=*/false);
}

void ShardReducer::Gradient::Clear() {
  const MutexLock lock(reducer.leaf_mutex_);
  // As in Reducer, what the running pass has added stays.
  if (usage != kUnused) return;
  shards.clear();
  held.reset();
}

absl::Status ShardReducer::TrackPass(engine::Pass& pass) {
  const engine::Pass* running = nullptr;
  if (!pass_.compare_exchange_strong(running, &pass)) {
    if (running == &pass) return absl::OkStatus();
    return AbortGroupOnError(
        group_, FailedPrecondition(
                    "DataParallelOptimizer: two backward passes reached its "
                    "parameters at once"));
  }
  absl::Status earlier_failure = failure_;
  pass.AddFinalCallback([self = shared_from_this()](absl::Status status) {
    if (status.ok()) {
      status = Annotate(self->FinishPass(), "cannot average the gradients");
    }
    self->failure_.Update(AbortGroupOnError(self->group_, status));
    for (Gradient& gradient : self->gradients_) gradient.held.reset();
    self->pass_ = nullptr;
    return status;
  });
  if (GradientSink::Of(pass) == nullptr) return earlier_failure;
  return Unimplemented(
      "a distributed backward pass cannot reach sharded parameters");
}

absl::Status ShardReducer::TakeTurns(bool is_end_of_pass) {
  for (; num_turns_ < order_.size(); ++num_turns_) {
    Gradient& gradient = gradients_[order_[num_turns_]];
    if (gradient.usage == kUnused && !is_end_of_pass) break;
    if (gradient.usage == kUnused && arrivals_) {
      arrivals_->push_back(gradient.index);
    }
    // A gradient from before the reducer was created is held too.
    if (gradient.held) gradient.usage = kUsed;
    gradient.has_had_turn = true;
    TANDEM_RETURN_IF_ERROR(Scatter(gradient));
  }
  return absl::OkStatus();
}

absl::Status ShardReducer::Scatter(Gradient& gradient) {
  const std::optional<DeferredGradient> held = std::exchange(gradient.held, {});
  const bool adds = !gradient.shards.empty();
  gradient.has_new_shards = !adds;
  for (size_t i = 0; i < pieces_[gradient.index].size(); ++i) {
    const Piece& piece = pieces_[gradient.index][i];
    if (!adds) {
      TANDEM_ASSIGN_OR_RETURN(gradient.shards.emplace_back(),
                              OpContext::Of(piece.rows)
                                  .New({piece.shard_size}, piece.rows.dtype()));
    }
    const Tensor& shard = gradient.shards[i];
    const auto issue =
        [&](const Tensor& buffer) -> absl::StatusOr<StagingRing::Use> {
      if (held) {
        TANDEM_RETURN_IF_ERROR(
            held->WriteRows(buffer, piece.first_row, /*accumulate=*/false));
      } else {
        std::fill_n(buffer.data<char>(), buffer.nbytes(), 0);
      }
      // An average that is to be added to the shard first lands in the buffer.
      const Tensor average = adds ? piece.ShardOf(buffer) : shard;
      StagingRing::Use use = {group_.ReduceScatter(
          buffer, average, piece.counts, ReduceOp::kAverage)};
      if (adds) {
        use.finish = [shard, average] {
          return internal::WriteScaled(shard, 1, average,
                                       /*accumulate=*/true);
        };
      }
      return use;
    };
    TANDEM_RETURN_IF_ERROR(
        ring_.Stage(piece.rows.shape(), piece.rows.dtype(), issue));
  }
  return absl::OkStatus();
}

absl::Status ShardReducer::FinishPass() {
  TANDEM_RETURN_IF_ERROR(TakeTurns(/*is_end_of_pass=*/true));
  TANDEM_RETURN_IF_ERROR(ring_.Drain());
  num_turns_ = 0;
  MetadataCollectives::Numbers usages;
  for (Gradient& gradient : gradients_) {
    usages.push_back(std::exchange(gradient.usage, kUnused));
    gradient.has_had_turn = false;
  }
  TANDEM_ASSIGN_OR_RETURN(
      usages, metadata_.AllReduceAndWait(std::move(usages), ReduceOp::kMax));
  for (Gradient& gradient : gradients_) {
    if (usages[gradient.index] == kUnused && gradient.has_new_shards) {
      gradient.shards.clear();
    }
    if (usages[gradient.index] == kLate) {
      TANDEM_RETURN_IF_ERROR(Scatter(gradient));
    }
  }
  TANDEM_RETURN_IF_ERROR(ring_.Drain());
  if (!arrivals_) return absl::OkStatus();
  TANDEM_ASSIGN_OR_RETURN(
      std::vector<int64_t> order,
      metadata_.BroadcastFromRankZero(*std::exchange(arrivals_, std::nullopt)));
  const auto is_index = [&](size_t index) { return index < gradients_.size(); };
  if (!std::ranges::all_of(order, is_index)) {
    return DataLoss("rank 0's order is damaged");
  }
  order_ = std::move(order);
  return absl::OkStatus();
}

}  // namespace tandem::autograd::ddp
