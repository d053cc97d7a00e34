#include "tandem/tools/collective_bench/process_group_collective.h"

#include <array>
#include <bit>

#include "tandem/core/status.h"

namespace tandem::bench {
namespace {

using c10d::OpKind;

std::span<float> ElementsOf(const Tensor& tensor) {
  return {tensor.data<float>(), static_cast<size_t>(tensor.numel())};
}

// Returns `tensor` if it is on the CPU, and otherwise a new, uninitialised CPU
// tensor of the same shape and type.
absl::StatusOr<Tensor> HostCounterpart(const Tensor& tensor) {
  return tensor.storage().is_cpu()
             ? tensor
             : Tensor::Empty(tensor.shape(), tensor.dtype());
}

// Returns the expected element `index` of an allreduce that treats each float32
// as two bfloat16. Both sums are packed into the bits of the returned float.
float ExpectedBFloat16Sum(int ranks, size_t index) {
  using Halves = std::array<BFloat16, 2>;
  std::array<float, 2> sums = {-0.F, -0.F};
  for (int rank = 0; rank < ranks; ++rank) {
    const auto halves = std::bit_cast<Halves>(InputValue(rank, index));
    sums = {sums[0] + halves[0].ToFloat(), sums[1] + halves[1].ToFloat()};
  }
  return std::bit_cast<float>(
      Halves{BFloat16::FromFloat(sums[0]), BFloat16::FromFloat(sums[1])});
}

}  // namespace

absl::StatusOr<std::unique_ptr<ProcessGroupCollective>>
ProcessGroupCollective::Create(c10d::ProcessGroup group, OpKind kind,
                               int64_t count, const Allocator& allocator) {
  const int64_t ranks = group.size();
  if (kind == OpKind::kSend && ranks < 2) {
    return InvalidArgument("a send needs two ranks");
  }
  const bool input_has_all_parts = kind == OpKind::kScatter ||
                                   kind == OpKind::kReduceScatter ||
                                   kind == OpKind::kAllToAll;
  const bool output_has_all_parts = kind == OpKind::kAllGather ||
                                    kind == OpKind::kGather ||
                                    kind == OpKind::kAllToAll;
  std::unique_ptr<ProcessGroupCollective> collective(
      new ProcessGroupCollective(std::move(group), kind, count));
  TANDEM_ASSIGN_OR_RETURN(
      collective->input_,
      Tensor::Empty({input_has_all_parts ? ranks : 1, count}, DType::kFloat32,
                    allocator));
  // The kinds up to kReduce (barrier, broadcast, allreduce and reduce) work in
  // place.
  TANDEM_ASSIGN_OR_RETURN(
      collective->output_,
      kind <= OpKind::kReduce
          ? collective->input_
          : Tensor::Empty({output_has_all_parts ? ranks : 1, count},
                          DType::kFloat32, allocator));
  TANDEM_ASSIGN_OR_RETURN(collective->scalar_,
                          Tensor::Empty({1}, DType::kFloat64, allocator));
  TANDEM_ASSIGN_OR_RETURN(collective->input_on_host_,
                          HostCounterpart(collective->input_));
  TANDEM_ASSIGN_OR_RETURN(collective->output_on_host_,
                          HostCounterpart(collective->output_));
  collective->allreduce_input_ = collective->input_;
  return collective;
}

absl::Status ProcessGroupCollective::UseBFloat16() {
  TANDEM_ASSIGN_OR_RETURN(
      allreduce_input_,
      Tensor::View(input_.storage(), {2 * input_.numel()}, DType::kBFloat16));
  return absl::OkStatus();
}

std::span<float> ProcessGroupCollective::input() {
  return ElementsOf(input_on_host_);
}

std::span<const float> ProcessGroupCollective::output() {
  return HasResult() && output_.storage().is_cpu() ? ElementsOf(output_)
                                                   : std::span<float>();
}

void ProcessGroupCollective::PublishInput() {
  if (!input_.storage().is_cpu()) Copy(input_, input_on_host_);
}

std::span<const float> ProcessGroupCollective::FetchOutput() {
  if (!output_.storage().is_cpu()) Copy(output_on_host_, output_);
  return HasResult() ? ElementsOf(output_on_host_) : std::span<float>();
}

float ProcessGroupCollective::Expected(size_t index) {
  if (allreduce_input_.dtype() == DType::kBFloat16) {
    return ExpectedBFloat16Sum(group_.size(), index);
  }
  // Where the output has a part from each rank, the rank whose part has
  // `index`.
  const auto sender = static_cast<int>(index / count_);
  const size_t own_part_offset = group_.rank() * count_;
  switch (kind_) {
    case OpKind::kAllReduce:
    case OpKind::kReduce:
      return ExpectedSum(group_.size(), index);
    case OpKind::kAllGather:
    case OpKind::kGather:
      return InputValue(sender, index % count_);
    case OpKind::kScatter:
      return InputValue(0, own_part_offset + index);
    case OpKind::kReduceScatter:
      return ExpectedSum(group_.size(), own_part_offset + index);
    case OpKind::kAllToAll:
      return InputValue(sender, own_part_offset + index % count_);
    default:
      return InputValue(0, index);
  }
}

void ProcessGroupCollective::Run() {
  if (++root_ == ranks_) root_ = 0;
  switch (kind_) {
    case OpKind::kAllReduce:
      return Await(group_.AllReduce(allreduce_input_));
    case OpKind::kBroadcast:
      return Await(group_.Broadcast(input_, root_));
    case OpKind::kReduce:
      return Await(group_.Reduce(input_, root_));
    case OpKind::kAllGather:
      return Await(group_.AllGather(input_, output_));
    case OpKind::kGather:
      return Await(group_.Gather(input_, output_, root_));
    case OpKind::kScatter:
      return Await(group_.Scatter(input_, output_, root_));
    case OpKind::kReduceScatter:
      return Await(group_.ReduceScatter(input_, output_));
    case OpKind::kAllToAll:
      return Await(group_.AllToAll(input_, output_));
    case OpKind::kSend:
      if (group_.rank() == 0) Await(group_.Send(input_, 1));
      if (group_.rank() <= 1) Await(group_.Recv(output_, 1 - group_.rank()));
      if (group_.rank() == 1) Await(group_.Send(output_, 0));
      return;
    default:
      return Barrier();
  }
}

double ProcessGroupCollective::MaxOverRanks(double value) {
  const Tensor on_host = Tensor::Borrow(absl::MakeSpan(&value, 1));
  Copy(scalar_, on_host);
  Await(group_.AllReduce(scalar_, ReduceOp::kMax));
  Copy(on_host, scalar_);
  return value;
}

bool ProcessGroupCollective::HasResult() const {
  if (kind_ == OpKind::kSend) return group_.rank() <= 1;
  return group_.rank() == root_ ||
         (kind_ != OpKind::kReduce && kind_ != OpKind::kGather);
}

}  // namespace tandem::bench
