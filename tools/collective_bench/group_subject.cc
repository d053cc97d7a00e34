#include "tandem/tools/collective_bench/group_subject.h"

#include <array>
#include <bit>

#include "tandem/core/status.h"

namespace tandem::bench {
namespace {

using c10d::OpKind;

std::span<float> ElementsOf(const Tensor& tensor) {
  return {tensor.data<float>(), static_cast<size_t>(tensor.numel())};
}

absl::StatusOr<Tensor> OnHost(const Tensor& tensor) {
  return tensor.storage().is_cpu()
             ? tensor
             : Tensor::Empty(tensor.shape(), tensor.dtype());
}

float SumOfHalves(int ranks, size_t index) {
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

absl::StatusOr<std::unique_ptr<GroupSubject>> GroupSubject::Create(
    c10d::ProcessGroup group, OpKind kind, int64_t count,
    const Allocator& allocator) {
  const int64_t ranks = group.size();
  if (kind == OpKind::kSend && ranks < 2) {
    return InvalidArgument("a send needs two ranks");
  }
  const bool divides = kind == OpKind::kScatter ||
                       kind == OpKind::kReduceScatter ||
                       kind == OpKind::kAllToAll;
  const bool gathers = kind == OpKind::kAllGather || kind == OpKind::kGather ||
                       kind == OpKind::kAllToAll;
  std::unique_ptr<GroupSubject> subject(
      new GroupSubject(std::move(group), kind, count));
  TANDEM_ASSIGN_OR_RETURN(
      subject->input_,
      Tensor::Empty({divides ? ranks : 1, count}, DType::kFloat32, allocator));
  TANDEM_ASSIGN_OR_RETURN(subject->output_,
                          kind <= OpKind::kReduce
                              ? subject->input_
                              : Tensor::Empty({gathers ? ranks : 1, count},
                                              DType::kFloat32, allocator));
  TANDEM_ASSIGN_OR_RETURN(subject->scalar_,
                          Tensor::Empty({1}, DType::kFloat64, allocator));
  TANDEM_ASSIGN_OR_RETURN(subject->input_on_host_, OnHost(subject->input_));
  TANDEM_ASSIGN_OR_RETURN(subject->output_on_host_, OnHost(subject->output_));
  subject->summed_ = subject->input_;
  return subject;
}

absl::Status GroupSubject::UseBFloat16() {
  TANDEM_ASSIGN_OR_RETURN(
      summed_,
      Tensor::View(input_.storage(), {2 * input_.numel()}, DType::kBFloat16));
  return absl::OkStatus();
}

std::span<float> GroupSubject::input() { return ElementsOf(input_on_host_); }

std::span<const float> GroupSubject::output() {
  return HasResult() && output_.storage().is_cpu() ? ElementsOf(output_)
                                                   : std::span<float>();
}

void GroupSubject::PublishInput() {
  if (!input_.storage().is_cpu()) Copy(input_, input_on_host_);
}

std::span<const float> GroupSubject::FetchOutput() {
  if (!output_.storage().is_cpu()) Copy(output_on_host_, output_);
  return HasResult() ? ElementsOf(output_on_host_) : std::span<float>();
}

float GroupSubject::Expected(size_t index) {
  if (summed_.dtype() == DType::kBFloat16) {
    return SumOfHalves(group_.size(), index);
  }
  const auto sender = static_cast<int>(index / count_);
  const size_t own_part = group_.rank() * count_;
  switch (kind_) {
    case OpKind::kAllReduce:
    case OpKind::kReduce:
      return ExpectedSum(group_.size(), index);
    case OpKind::kAllGather:
    case OpKind::kGather:
      return InputValue(sender, index % count_);
    case OpKind::kScatter:
      return InputValue(0, own_part + index);
    case OpKind::kReduceScatter:
      return ExpectedSum(group_.size(), own_part + index);
    case OpKind::kAllToAll:
      return InputValue(sender, own_part + index % count_);
    default:
      return InputValue(0, index);
  }
}

void GroupSubject::Run() {
  switch (kind_) {
    case OpKind::kAllReduce:
      return Await(group_.AllReduce(summed_));
    case OpKind::kBroadcast:
      return Await(group_.Broadcast(input_, 0));
    case OpKind::kReduce:
      return Await(group_.Reduce(input_, 0));
    case OpKind::kAllGather:
      return Await(group_.AllGather(input_, output_));
    case OpKind::kGather:
      return Await(group_.Gather(input_, output_, 0));
    case OpKind::kScatter:
      return Await(group_.Scatter(input_, output_, 0));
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

double GroupSubject::MaxOverRanks(double value) {
  const Tensor on_host = Tensor::Borrow(absl::MakeSpan(&value, 1));
  Copy(scalar_, on_host);
  Await(group_.AllReduce(scalar_, ReduceOp::kMax));
  Copy(on_host, scalar_);
  return value;
}

bool GroupSubject::HasResult() const {
  if (kind_ == OpKind::kSend) return group_.rank() <= 1;
  return group_.rank() == 0 ||
         (kind_ != OpKind::kReduce && kind_ != OpKind::kGather);
}

}  // namespace tandem::bench
