#ifndef TANDEM_TOOLS_COLLECTIVE_BENCH_PROCESS_GROUP_COLLECTIVE_H_
#define TANDEM_TOOLS_COLLECTIVE_BENCH_PROCESS_GROUP_COLLECTIVE_H_

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/c10d/process_group.h"
#include "tandem/tools/collective_bench/timing_loop.h"

namespace tandem::bench {

// Adapts one kind of operation of a ProcessGroup to the timing loop. It works
// on float32. A send goes from rank 0 to rank 1 and back.
//
// A failed group fails every later call at once, so the loop need not stop at
// an error. The first one is kept in status(), to be checked afterwards.
class ProcessGroupCollective final : public CollectiveUnderTest {
 public:
  // Allocates the operation's tensors from `allocator`. `count` is the number
  // of elements that go from one rank to another, so an input or output with a
  // part for every rank has `count` times the group's size.
  static absl::StatusOr<std::unique_ptr<ProcessGroupCollective>> Create(
      c10d::ProcessGroup group, c10d::OpKind kind, int64_t count,
      const Allocator& allocator);

  // Makes an allreduce treat each float32 of the input as two bfloat16, so that
  // it moves the same number of bytes.
  absl::Status UseBFloat16();

  // Returns the first error of any operation so far.
  const absl::Status& status() const { return status_; }

  std::span<float> input() override;
  std::span<const float> output() override;
  void PublishInput() override;
  std::span<const float> FetchOutput() override;
  float Expected(size_t index) override;
  void Run() override;
  void Barrier() override { Await(group_.Barrier()); }
  double MaxOverRanks(double value) override;

 private:
  ProcessGroupCollective(c10d::ProcessGroup group, c10d::OpKind kind,
                         int64_t count)
      : group_(std::move(group)),
        kind_(kind),
        count_(count),
        ranks_(group_.size()),
        root_(ranks_ - 1) {}

  // Returns whether the operation leaves a result on this rank.
  bool HasResult() const;

  // Waits for `future`, and keeps its error if it is the first.
  void Await(const Future<>& future) { status_.Update(future.Wait()); }

  // Copies a tensor, between the host and a GPU if need be, and waits.
  void Copy(const Tensor& to, const Tensor& from) {
    Await(to.CopyFrom(from, scalar_.storage().stream()));
  }

  const c10d::ProcessGroup group_;
  const c10d::OpKind kind_;
  const size_t count_;
  const int ranks_;
  int root_;  // Of the latest Run.
  Tensor input_;
  Tensor output_;  // Equal to `input_` if the operation works in place.
  Tensor allreduce_input_;  // `input_`, or a bfloat16 view of it.
  Tensor scalar_;           // One float64, for MaxOverRanks.
  // Host copies of `input_` and `output_` if those are on a GPU, and otherwise
  // the tensors themselves.
  Tensor input_on_host_;
  Tensor output_on_host_;
  absl::Status status_;
};

}  // namespace tandem::bench

#endif  // TANDEM_TOOLS_COLLECTIVE_BENCH_PROCESS_GROUP_COLLECTIVE_H_
