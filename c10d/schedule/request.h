// The checks that every call passes, whatever the backend.

#ifndef TANDEM_C10D_SCHEDULE_REQUEST_H_
#define TANDEM_C10D_SCHEDULE_REQUEST_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/c10d/operation.h"
#include "tandem/c10d/schedule/staging.h"
#include "tandem/core/device.h"
#include "tandem/core/tensor.h"

namespace tandem::c10d {

// A send or receive as the caller gave it.
struct TransferRequest {
  const Tensor* tensor;
  bool sends;
  int peer;
  int tag;
};

// A call as the caller gave it.
struct Request {
  using Counts = absl::Span<const int64_t>;

  OpKind kind;
  int root = 0;
  ReduceOp op = ReduceOp::kSum;

  // What this rank reads and writes: nothing, one tensor, or a list. If a call
  // works in place, both are the very same span.
  absl::Span<const Tensor> input;
  absl::Span<const Tensor> output;

  // Each rank's elements, if they are uneven. Only an all-to-all has both.
  const Counts* counts = nullptr;
  const Counts* output_counts = nullptr;

  absl::Span<const TransferRequest> transfers;
  int* sender = nullptr;           // Where a receive reports its peer, or null.
  const Stream* stream = nullptr;  // Null if none was given.
};

// A call that is ready for its turn.
struct Job {
  Operation operation;  // Without its sequence number.
  Buffers buffers;
  Event ready;  // When the caller's stream has reached it.
  int* sender = nullptr;
};

// Overwrites `job`, which holds no buffers. Its operation has its rank and
// ranks.
absl::Status Prepare(const Request& request, Staging& staging, Job& job);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SCHEDULE_REQUEST_H_
