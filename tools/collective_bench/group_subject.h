#ifndef TANDEM_TOOLS_COLLECTIVE_BENCH_GROUP_SUBJECT_H_
#define TANDEM_TOOLS_COLLECTIVE_BENCH_GROUP_SUBJECT_H_

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/c10d/process_group.h"
#include "tandem/tools/collective_bench/method.h"

namespace tandem::bench {

// One kind of operation of a ProcessGroup, on float32, with rank 0 as the root.
// A send goes from rank 0 to rank 1 and back.
//
// A failed group fails every later call at once, so errors are only noted.
class GroupSubject final : public Subject {
 public:
  // `count` elements go from one rank to another.
  static absl::StatusOr<std::unique_ptr<GroupSubject>> Create(
      c10d::ProcessGroup group, c10d::OpKind kind, int64_t count,
      const Allocator& allocator);

  // Makes an allreduce take each float as two bfloat16.
  absl::Status UseBFloat16();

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
  GroupSubject(c10d::ProcessGroup group, c10d::OpKind kind, int64_t count)
      : group_(std::move(group)), kind_(kind), count_(count) {}

  bool HasResult() const;
  void Await(const Future<>& future) { status_.Update(future.Wait()); }
  void Copy(const Tensor& to, const Tensor& from) {
    Await(to.CopyFrom(from, scalar_.storage().stream()));
  }

  const c10d::ProcessGroup group_;
  const c10d::OpKind kind_;
  const size_t count_;
  Tensor input_;
  Tensor output_;
  Tensor summed_;  // The input, as an allreduce takes it.
  Tensor scalar_;
  // The same tensors, unless those are on a GPU.
  Tensor input_on_host_;
  Tensor output_on_host_;
  absl::Status status_;
};

}  // namespace tandem::bench

#endif  // TANDEM_TOOLS_COLLECTIVE_BENCH_GROUP_SUBJECT_H_
