// Validates a call on a ProcessGroup and turns it into an Operation. These
// checks are the same for every backend.

#ifndef TANDEM_C10D_SCHEDULE_REQUEST_H_
#define TANDEM_C10D_SCHEDULE_REQUEST_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "tandem/c10d/operation.h"
#include "tandem/c10d/schedule/staging.h"
#include "tandem/core/device.h"
#include "tandem/core/tensor.h"

namespace tandem::c10d {

// The arguments of a send or receive, not yet validated.
struct TransferRequest {
  const Tensor* tensor;
  bool sends;
  int peer;
  int tag;
};

// The arguments of a call on a ProcessGroup, not yet validated. It only points
// to them, so it is valid only during that call.
struct Request {
  using Counts = absl::Span<const int64_t>;

  OpKind kind;
  int root = 0;
  ReduceOp op = ReduceOp::kSum;

  // What this rank reads and writes in a collective: nothing, one tensor, or a
  // list. If the call works in place, both are the very same span.
  absl::Span<const Tensor> input;
  absl::Span<const Tensor> output;

  // The number of elements in each rank's part, or null if the parts are equal.
  // Only an all-to-all has both, and there `counts` is for the input.
  const Counts* counts = nullptr;
  const Counts* output_counts = nullptr;

  absl::Span<const TransferRequest> transfers;
  int* sender = nullptr;           // Where RecvFromAny reports the sender.
  const Stream* stream = nullptr;  // Null if the caller gave none.
  std::optional<absl::Duration> timeout;  // See Collective::timeout.
};

// A call that has been validated, with all that it needs to run when its turn
// comes.
struct PreparedCall {
  // Makes this a call of the kind of `request`, with its sender and timeout but
  // no bytes yet.
  void Reset(const Request& request) {
    operation.signature = {.kind = request.kind};
    operation.input = {};
    operation.output = {};
    operation.input_ends.clear();
    operation.output_ends.clear();
    operation.transfers.clear();
    sender = request.sender;
    timeout = request.timeout;
  }

  Operation operation;  // The scheduler adds the sequence number.
  Buffers buffers;      // Keeps the operation's bytes alive.

  // Becomes ready when the caller's stream has reached the call. Work reuses it
  // for the event that each later stage waits for.
  Event ready;

  int* sender = nullptr;                  // Request::sender, which may be null.
  std::optional<absl::Duration> timeout;  // Request::timeout.
};

// Returns InvalidArgument unless `timeout` is positive.
absl::Status CheckTimeout(absl::Duration timeout);

// Validates `request` and overwrites `call` with it. `call` must hold no
// buffers, and the `rank` and `ranks` of its operation must be set. After an
// error it may hold buffers, which the caller must release.
absl::Status Prepare(const Request& request, Staging& staging,
                     PreparedCall& call);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SCHEDULE_REQUEST_H_
