#ifndef TANDEM_C10D_PROCESS_GROUP_H_
#define TANDEM_C10D_PROCESS_GROUP_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/store/store.h"
#include "tandem/core/future.h"
#include "tandem/core/storage.h"
#include "tandem/core/tensor.h"

namespace tandem::c10d {

struct InitOptions;

// Processes that run collectives together.
//
// Every rank issues the same collectives in the same order. Ranks are checked
// against each other on every call, and one that differs fails the group. A
// collective holds its tensor until its future is final; until then the caller
// leaves the elements alone. Tensors may be strided or empty, and are on the
// CPU.
//
// A failure ends all pending work on all ranks, and the group for good:
//   FailedPrecondition  the ranks disagree
//   Unavailable         a peer died, or closed too soon
//   DeadlineExceeded    a peer did not arrive
//   Cancelled           a rank aborted
// A call with a wrong argument gets InvalidArgument at once. The group survives
// that only if every rank refused the same call.
//
// A copyable, thread-safe handle. Dropping the last one closes the group, and
// waits up to five seconds for that; pending work goes on beyond them.
class ProcessGroup {
 public:
  // As InitProcessGroup in c10d.h, for programs that link only the backend they
  // name in `options`.
  static absl::StatusOr<ProcessGroup> Create(const InitOptions& options);

  int rank() const;
  int size() const;
  absl::Span<const Member> members() const;  // By rank.
  std::string_view backend_name() const;

  // How many threads this rank can keep busy without taking cores from the
  // other ranks on its host. At least 1.
  int cores_per_rank() const;

  // Memory on which this group's collectives are fastest.
  Allocator allocator() const;

  // Replaces `tensor` with the reduction over all ranks: the same bits on each.
  Future<> AllReduce(const Tensor& tensor, ReduceOp op = ReduceOp::kSum) const;

  // Replaces `tensor` with that of rank `root`.
  Future<> Broadcast(const Tensor& tensor, int root) const;

  // Succeeds once every rank has issued it and finished its earlier
  // collectives.
  Future<> Barrier() const;

  // Fails the group with Cancelled, here at once and on the peers promptly.
  void Abort(std::string_view reason) const;

  // Finishes pending work, refuses more, and returns the group's failure, if it
  // had one. A rank that hosts the store also waits for the others to close.
  absl::Status Close() const;

 private:
  class State;

  explicit ProcessGroup(std::shared_ptr<State> state)
      : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

struct InitOptions {
  // For rendezvous, and for each operation from the time its turn comes.
  absl::Duration timeout = absl::Minutes(10);

  // Given the group before any rank's creation returns, so that code which a
  // peer can trigger finds it in place.
  std::function<void(ProcessGroup)> publish;

  // Give both or neither. By default they come from the launcher's variables.
  std::optional<int> rank;
  std::optional<int> size;

  // Where the ranks meet. By default that is MASTER_ADDR and MASTER_PORT, which
  // rank 0 hosts unless the launcher does.
  std::shared_ptr<Store> store;

  // Tells apart groups that are created at the same time on one store.
  std::string name = "default";

  BackendFactory backend;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_PROCESS_GROUP_H_
