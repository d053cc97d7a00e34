// Measures how the time of sends and receives grows with the number that are
// pending. Each pattern runs with 1,000 messages and with 10,000, and should
// handle as many per second with both. The two ranks are threads of this
// process.

#include <thread>
#include <vector>

#include "benchmark/benchmark.h"
#include "c10d/benchmark/pair.h"
#include "tandem/c10d/c10d.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// One rank's side of a pattern with `count` messages. `tensor` has one element,
// for the pattern to send or receive. Rank 0 sends first.
using Pattern = absl::Status(const ProcessGroup& group, const Tensor& tensor,
                             int count);

// Issues this rank's side of the message with `tag`.
Future<> Issue(const ProcessGroup& group, const Tensor& tensor, int tag) {
  return group.rank() == 0 ? group.Send(tensor, 1, tag)
                           : group.Recv(tensor, 0, tag);
}

absl::Status WaitForEach(const std::vector<Future<>>& futures) {
  for (const Future<>& future : futures) TANDEM_RETURN_IF_ERROR(future.Wait());
  return absl::OkStatus();
}

// The common case: a message goes back and forth, with one transfer pending.
absl::Status PingPong(const ProcessGroup& group, const Tensor& tensor,
                      int count) {
  const int peer = 1 - group.rank();
  for (int i = 0; i < count; ++i) {
    TANDEM_RETURN_IF_ERROR((i % 2 == group.rank() ? group.Send(tensor, peer)
                                                  : group.Recv(tensor, peer))
                               .Wait());
  }
  return absl::OkStatus();
}

// All tags are sent in order, and then received in reverse.
absl::Status ReceivedInReverse(const ProcessGroup& group, const Tensor& tensor,
                               int count) {
  std::vector<Future<>> futures(count);
  if (group.rank() == 1) TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  for (int i = 0; i < count; ++i) {
    futures[i] = Issue(group, tensor, group.rank() == 0 ? i : count - 1 - i);
  }
  if (group.rank() == 0) TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  return WaitForEach(futures);
}

// All receives are posted first. They are satisfied in reverse, and a barrier
// before each makes them finish one at a time.
absl::Status SatisfiedInReverse(const ProcessGroup& group, const Tensor& tensor,
                                int count) {
  std::vector<Future<>> futures(count);
  for (int tag = 0; tag < count && group.rank() == 1; ++tag) {
    futures[tag] = Issue(group, tensor, tag);
  }
  for (int tag = count - 1; tag >= 0; --tag) {
    TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
    if (group.rank() == 0) futures[tag] = Issue(group, tensor, tag);
    TANDEM_RETURN_IF_ERROR(futures[tag].Wait());
  }
  return absl::OkStatus();
}

// Each rank issues all its transfers as one batch.
absl::Status OneBatch(const ProcessGroup& group, const Tensor& /*tensor*/,
                      int count) {
  std::vector<float> values(count);
  std::vector<PeerOp> batch;
  batch.reserve(count);
  for (int tag = 0; tag < count; ++tag) {
    batch.push_back({Tensor::Borrow(absl::MakeSpan(&values[tag], 1)),
                     /*sends=*/group.rank() == 0, 1 - group.rank(), tag});
  }
  return group.Batch(batch).Wait();
}

// All receives stay pending during as many barriers, and are then satisfied in
// order.
absl::Status BesideCollectives(const ProcessGroup& group, const Tensor& tensor,
                               int count) {
  std::vector<Future<>> futures(count);
  const auto issue_all = [&] {
    for (int i = 0; i < count; ++i) futures[i] = Issue(group, tensor, i);
  };
  if (group.rank() == 1) issue_all();
  for (int i = 0; i < count; ++i) {
    TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  }
  if (group.rank() == 0) issue_all();
  return WaitForEach(futures);
}

// Measures `pattern`, with the number of messages in the second argument.
void Transfers(benchmark::State& state, Pattern* pattern) {
  const auto groups = NewPair(state);
  const auto count = static_cast<int>(state.range(1));
  const Tensor sent = Tensor::Zeros({1}, DType::kFloat32).value();
  const Tensor received = Tensor::Zeros({1}, DType::kFloat32).value();
  const std::jthread sender([&] {
    for (int64_t i = 0; i < state.max_iterations; ++i) {
      pattern(groups.first, sent, count).IgnoreError();
    }
  });
  for (auto iteration : state) {
    if (!pattern(groups.second, received, count).ok()) {
      return state.SkipWithError("a transfer failed");
    }
  }
  state.SetItemsProcessed(state.iterations() * count);
}

// Measures the CPU cost of one send and one receive that was posted before it.
// One thread acts as both ranks, so no cache line moves between cores.
void OneMessage(benchmark::State& state) {
  const auto [sender, receiver] = NewPair(state);
  const Tensor sent = Tensor::Zeros({1}, DType::kFloat32).value();
  const Tensor received = Tensor::Zeros({1}, DType::kFloat32).value();
  for (auto iteration : state) {
    const Future<> receive = receiver.Recv(received, 0);
    if (!sender.Send(sent, 1).Wait().ok() || !receive.Wait().ok()) {
      return state.SkipWithError("a transfer failed");
    }
  }
}
BENCHMARK(OneMessage)->ArgName("gloo")->Arg(0);

#define TANDEM_BENCHMARK_PATTERN(pattern)        \
  BENCHMARK_CAPTURE(Transfers, pattern, pattern) \
      ->ArgNames({"gloo", "messages"})           \
      ->ArgsProduct({{0, 1}, {1000, 10000}})     \
      ->Unit(benchmark::kMillisecond)            \
      ->UseRealTime()

TANDEM_BENCHMARK_PATTERN(PingPong);
TANDEM_BENCHMARK_PATTERN(ReceivedInReverse);
TANDEM_BENCHMARK_PATTERN(SatisfiedInReverse);
TANDEM_BENCHMARK_PATTERN(OneBatch);
TANDEM_BENCHMARK_PATTERN(BesideCollectives);

}  // namespace
}  // namespace tandem::c10d
