#ifndef TANDEM_C10D_NCCL_LIBRARY_INTEGER_AVERAGE_H_
#define TANDEM_C10D_NCCL_LIBRARY_INTEGER_AVERAGE_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/operation.h"
#include "tandem/core/storage.h"

namespace tandem::c10d::nccl {

// An allreduce, reduce or reduce-scatter that averages integers. NCCL's own
// average sums in the elements' type, which overflows, so this one uses NCCL
// only to move data. Each rank averages one share of the tensor, in three steps
// on one stream:
//
//   1. distribute()  an all-to-all that brings it all ranks' inputs for its
//                    share, as the rows of a temporary buffer
//   2. AverageRows   Tandem's GPU kernel
//   3. collect()     an allgather or a gather of the shares
//
// The object holds the buffer, so it must live until step 3 is on the stream.
//
// Thread-compatible.
class IntegerAverage {
 public:
  // Returns whether `operation` needs this class. The answer is the same on all
  // ranks.
  static bool IsNeededFor(const Operation& operation);

  // Plans `operation`, and takes the buffer from `allocator` for `stream`.
  static absl::StatusOr<IntegerAverage> Create(const Operation& operation,
                                               const Allocator& allocator,
                                               const Stream& stream);

  const Operation& distribute() const { return distribute_; }
  const Operation& collect() const { return collect_; }

  // Queues the kernel. distribute() must already be on the stream.
  absl::Status AverageRows();
  bool has_averaged_rows() const { return has_averaged_rows_; }

 private:
  IntegerAverage() = default;

  Storage rows_;
  // Where the kernel writes: the output of a reduce-scatter, and otherwise the
  // first row.
  Bytes averages_;
  Operation distribute_;
  Operation collect_;
  bool has_averaged_rows_ = false;
};

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_LIBRARY_INTEGER_AVERAGE_H_
