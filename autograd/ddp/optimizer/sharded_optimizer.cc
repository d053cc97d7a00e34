#include "tandem/autograd/ddp/optimizer/sharded_optimizer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "tandem/autograd/ddp/optimizer/shard_reducer.h"
#include "tandem/autograd/ddp/replica/replica.h"
#include "tandem/autograd/optim/gradient_norm.h"
#include "tandem/autograd/optim/optimizer_access.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

// A ShardReducer leaves this rank its shard of each piece's gradient. A step
// applies the optimizer's formula to the same shard of the parameter, with
// state for that shard alone, and then gathers the piece from all ranks in
// place.
class ShardedOptimizer final : public DataParallelOptimizer {
 public:
  ShardedOptimizer(c10d::ProcessGroup group,
                   std::shared_ptr<Optimizer> optimizer,
                   std::shared_ptr<ShardReducer> reducer)
      : DataParallelOptimizer(std::move(optimizer)),
        group_(std::move(group)),
        reducer_(std::move(reducer)),
        access_(this->optimizer()) {}

  absl::Status Step() override {
    return Annotate(AbortGroupOnError(group_, UpdateAndGather()),
                    access_.name());
  }

  absl::StatusOr<double> ClipGradientNorm(double max_norm) override {
    std::vector<Tensor> shards;
    std::vector<double> squares(num_parameters());
    absl::Status status =
        AbortGroupOnError(group_, SumSquaresOverRanks(shards, squares));
    if (status.ok()) {
      absl::StatusOr<double> norm =
          ScaleToNorm(shards, max_norm, optimizer().parameters(), squares);
      if (norm.ok()) return norm;
      status = norm.status();
    }
    return Annotate(status, "ClipGradientNorm");
  }

 private:
  size_t num_parameters() const { return optimizer().parameters().size(); }

  absl::Status AllocateState() override {
    while (states_.size() < num_parameters()) {
      std::vector<std::vector<Tensor>> by_piece;
      for (const Piece& piece : reducer_->pieces(states_.size())) {
        TANDEM_ASSIGN_OR_RETURN(by_piece.emplace_back(),
                                access_.NewState(piece.ShardOf(piece.rows)));
      }
      states_.push_back(std::move(by_piece));
    }
    return absl::OkStatus();
  }

  // A tensor with no dimensions, such as a count of steps, is the same for
  // every piece and on every rank.
  std::vector<TensorPart> StateOf(size_t index) const override {
    const absl::Span<const int64_t> shape =
        optimizer().parameters()[index].shape();
    std::vector<TensorPart> parts;
    int64_t piece_begin = 0;
    for (size_t i = 0; i < states_[index].size(); ++i) {
      const Piece& piece = reducer_->pieces(index)[i];
      for (size_t kind = 0; kind < states_[index][i].size(); ++kind) {
        const Tensor& tensor = states_[index][i][kind];
        const std::string name = access_.StateName(kind);
        parts.push_back(
            tensor.ndim() == 0
                ? TensorPart::Replicated(name, tensor)
                : TensorPart{.name = name,
                             .shape = {shape.begin(), shape.end()},
                             .first = piece_begin + piece.shard_begin,
                             .elements = tensor});
      }
      piece_begin += piece.rows.numel();
    }
    return parts;
  }

  absl::Status UpdateAndGather() {
    TANDEM_RETURN_IF_ERROR(reducer_->CheckIdle());
    TANDEM_RETURN_IF_ERROR(access_.Check());
    std::vector<Future<>> gathers;
    absl::Status status;
    for (size_t index = 0; index < num_parameters() && status.ok(); ++index) {
      const std::vector<Tensor>& gradients = reducer_->shards(index);
      for (size_t i = 0; i < gradients.size(); ++i) {
        const Piece& piece = reducer_->pieces(index)[i];
        const Tensor shard = piece.ShardOf(piece.rows);
        status = access_.UpdateParameter(index, shard, gradients[i],
                                         states_[index][i]);
        if (!status.ok()) break;
        gathers.push_back(group_.AllGather(shard, piece.rows, piece.counts));
      }
    }
    // After an error too, nothing may still be writing the parameters on
    // return.
    for (const Future<>& gather : gathers) status.Update(gather.Wait());
    return status;
  }

  // Appends this rank's shards of the gradients to `shards`, and sets `squares`
  // to the sum of the squares of each parameter's whole gradient.
  absl::Status SumSquaresOverRanks(std::vector<Tensor>& shards,
                                   std::vector<double>& squares) const {
    TANDEM_RETURN_IF_ERROR(reducer_->CheckIdle());
    for (size_t index = 0; index < num_parameters(); ++index) {
      for (const Tensor& shard : reducer_->shards(index)) {
        TANDEM_ASSIGN_OR_RETURN(const double sum, SumOfSquares(shard));
        squares[index] += sum;
        shards.push_back(shard);
      }
    }
    return group_.AllReduce(Tensor::Borrow(absl::MakeSpan(squares))).Wait();
  }

  const c10d::ProcessGroup group_;
  const std::shared_ptr<ShardReducer> reducer_;
  const OptimizerAccess access_;

  // The optimizer's state, by parameter and then by piece.
  std::vector<std::vector<std::vector<Tensor>>> states_;
};

// Fails unless the optimizer and its parameters can be sharded in `group`.
absl::Status CheckShardable(const c10d::ProcessGroup& group,
                            const Optimizer& optimizer) {
  if (const OptimizerAccess access(optimizer); !access.IsElementwise()) {
    return InvalidArgument("%s is not elementwise, and so cannot be sharded",
                           access.name());
  }
  if (!group.allocator().device().is_cpu()) {
    return Unimplemented("sharding needs a group that works on the CPU");
  }
  std::map<const char*, const Variable*> by_address;
  const auto overlap = [](const Variable& a, const Variable& b) {
    return InvalidArgument("%s and %s share memory, and so cannot be sharded",
                           a.edge().node->name(), b.edge().node->name());
  };
  for (const Variable& parameter : optimizer.parameters()) {
    const Tensor& value = parameter.value();
    if (!value.storage().is_cpu() || !value.is_contiguous()) {
      return Unimplemented("%s must be contiguous and on the CPU to be sharded",
                           parameter.edge().node->name());
    }
    if (value.numel() == 0) continue;
    const auto [entry, is_new] =
        by_address.emplace(value.data<char>(), &parameter);
    if (!is_new) return overlap(*entry->second, parameter);
  }
  const Variable* previous = nullptr;
  for (const auto& [address, parameter] : by_address) {
    if (previous != nullptr &&
        address < previous->value().data<char>() + previous->value().nbytes()) {
      return overlap(*previous, *parameter);
    }
    previous = parameter;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<DataParallelOptimizer>> CreateShardedOptimizer(
    const c10d::ProcessGroup& group, std::shared_ptr<Optimizer> optimizer,
    size_t piece_bytes) {
  TANDEM_RETURN_IF_ERROR(
      AbortGroupOnError(group, CheckShardable(group, *optimizer)));
  const auto replica = Replica::Of(optimizer->parameters(), {});
  TANDEM_RETURN_IF_ERROR(AbortGroupOnError(group, replica.status()));
  const auto metadata = MetadataCollectives::Create(group);
  TANDEM_RETURN_IF_ERROR(AbortGroupOnError(group, metadata.status()));
  TANDEM_RETURN_IF_ERROR(
      metadata->CheckParametersMatch(replica->values, replica->names));
  TANDEM_ASSIGN_OR_RETURN(const MetadataCollectives::Numbers agreed_bytes,
                          metadata->BroadcastFromRankZero({static_cast<int64_t>(
                              std::clamp<size_t>(piece_bytes, 1, INT64_MAX))}));
  auto reducer = ShardReducer::Create(group, *metadata, optimizer->parameters(),
                                      agreed_bytes[0]);
  TANDEM_RETURN_IF_ERROR(AbortGroupOnError(group, reducer.status()));
  return std::make_unique<ShardedOptimizer>(group, std::move(optimizer),
                                            *std::move(reducer));
}

}  // namespace tandem::autograd::ddp
