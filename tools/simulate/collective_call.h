#ifndef TANDEM_TOOLS_SIMULATE_COLLECTIVE_CALL_H_
#define TANDEM_TOOLS_SIMULATE_COLLECTIVE_CALL_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "tandem/c10d/operation.h"

namespace tandem::simulate {

// One collective on all ranks: their operations, their buffers, and a check of
// the result. The inputs start as int32 values that differ by rank and
// position.
//
// Thread-compatible. Not copyable, since the operations point into it.
class CollectiveCall {
 public:
  struct Shape {
    c10d::OpKind kind;
    // The elements in the tensor, or in each part.
    size_t count = 1;
    int root = 0;
    // Whether the parts range in size from nothing to twice `count`.
    bool is_uneven = false;
    DType dtype = DType::kInt32;
    ReduceOp op = ReduceOp::kSum;
  };

  CollectiveCall(int ranks, const Shape& shape);
  CollectiveCall(const CollectiveCall&) = delete;
  CollectiveCall& operator=(const CollectiveCall&) = delete;

  // The operations, by rank. Their inputs may be changed before a run, if Check
  // is not needed.
  absl::Span<c10d::Operation> operations() {
    return absl::MakeSpan(operations_);
  }

  // Describes the first wrong output of `rank`, or change to an input of its
  // that is not an output. Returns "" if there is none. The call must be of
  // int32, and a reduction must be a sum.
  std::string Check(int rank) const;

 private:
  // Returns how many elements rank `from` gives to rank `to`.
  size_t Count(int from, int to) const;

  // Returns the offset in bytes at which each of the parts ends that `rank`
  // sends, or receives.
  std::vector<size_t> PartEnds(int rank, bool sends) const;

  const int ranks_;
  const Shape shape_;
  std::vector<std::vector<std::byte>> buffers_;  // Two for each rank.
  std::vector<c10d::Operation> operations_;
};

}  // namespace tandem::simulate

#endif  // TANDEM_TOOLS_SIMULATE_COLLECTIVE_CALL_H_
