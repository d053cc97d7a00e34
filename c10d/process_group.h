#ifndef TANDEM_C10D_PROCESS_GROUP_H_
#define TANDEM_C10D_PROCESS_GROUP_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "tandem/c10d/backend.h"        // IWYU pragma: export
#include "tandem/c10d/flight_record.h"  // IWYU pragma: export
#include "tandem/c10d/peer_op.h"        // IWYU pragma: export
#include "tandem/core/future.h"
#include "tandem/core/storage.h"
#include "tandem/core/tensor.h"

namespace tandem::c10d {

class ProcessGroup;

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

  // For rendezvous alone, in place of `timeout`.
  std::optional<absl::Duration> creation_timeout;

  // If the group fails, each rank that learns of it adds its flight record to
  // one trace in this folder, which is created. By default
  // TANDEM_FLIGHT_RECORD_DIR.
  std::string flight_record_folder;
};

// As in InitOptions. What they leave out is the parent's.
struct SubgroupOptions {
  std::optional<absl::Duration> timeout;  // For its operations.
  std::function<void(ProcessGroup)> publish;
  // Needed only to create two of the same ranks at the same time.
  std::string name;
  BackendFactory backend;
};

struct RegroupOptions {
  // How long to wait for a rank that is not known to be lost, and then for the
  // new group to form. It must cover the time that a rank may take to notice.
  absl::Duration patience = absl::Seconds(30);

  // Fewer survivors than this do not go on.
  int min_size = 1;

  // As in InitOptions. If a rank is lost meanwhile, it is called again.
  std::function<void(ProcessGroup)> publish;
};

// Processes that run collectives together, and send to each other.
//
// Every rank issues the same collectives in the same order. Ranks are checked
// against each other on every call, and one that differs fails the group. An
// operation holds its tensors until its future is final; until then, only later
// collectives of this group may use the elements. Tensors may be strided or
// empty. Their shapes do not matter: elements go in row-major order.
//
// An operation starts after the work queued so far on `stream`, which is by
// default that of its first tensor on a device. Later work is not ordered after
// it until you call WaitOn.
//
// A failure ends all pending work on all ranks, and the group for good:
//   FailedPrecondition  the ranks disagree
//   Unavailable         a peer died, or closed too soon
//   DeadlineExceeded    a peer did not arrive
//   Cancelled           a rank aborted
// RanksAtFault, in fault.h, reads from the error whose fault it was.
// A call with a wrong argument gets InvalidArgument at once, and one that the
// backend cannot do Unimplemented. If it is a collective, the group survives
// that only if every rank refused it.
//
// A copyable, thread-safe handle. Dropping the last one closes the group, and
// waits up to five seconds for that; pending work goes on beyond them. A
// callback that drops it does not wait: the process's exit does instead.
class ProcessGroup {
 public:
  using Counts = absl::Span<const int64_t>;  // Of elements, by rank.
  using MaybeStream = std::optional<Stream>;

  // As InitProcessGroup in c10d.h, for programs that link only the backend they
  // name in `options`.
  static absl::StatusOr<ProcessGroup> Create(const InitOptions& options);

  int rank() const;
  int size() const;
  std::string_view backend_name() const;

  // By rank. Unless the backend did, the first call reads them from the store.
  absl::StatusOr<absl::Span<const Member>> members() const;

  // How many threads this rank can keep busy without taking cores from the
  // other ranks on its host. At least 1.
  int cores_per_rank() const;

  // Memory on which this group's collectives are fastest.
  Allocator allocator() const;

  // Replaces `tensor` with the reduction over all ranks: the same bits on each.
  Future<> AllReduce(const Tensor& tensor, ReduceOp op = ReduceOp::kSum,
                     const MaybeStream& stream = {}) const;

  // The same for tensors of one type, packed into one operation.
  Future<> AllReduce(absl::Span<const Tensor> tensors,
                     ReduceOp op = ReduceOp::kSum,
                     const MaybeStream& stream = {}) const;

  // As AllReduce, but only the tensor of `root` changes.
  Future<> Reduce(const Tensor& tensor, int root, ReduceOp op = ReduceOp::kSum,
                  const MaybeStream& stream = {}) const;

  // Replaces `tensor` with that of rank `root`.
  Future<> Broadcast(const Tensor& tensor, int root,
                     const MaybeStream& stream = {}) const;

  // In the next four, one tensor is a rank's part and the other is all the
  // parts in order of rank. The parts are equal, or as `counts` says, which
  // every rank gives. The two tensors are apart, or the part lies in its place
  // in the whole.

  // Gives every rank all the inputs.
  Future<> AllGather(const Tensor& input, const Tensor& output,
                     const MaybeStream& stream = {}) const;
  Future<> AllGather(const Tensor& input, const Tensor& output, Counts counts,
                     const MaybeStream& stream = {}) const;

  // Gives `root` all the inputs. The other ranks' `output` is ignored.
  Future<> Gather(const Tensor& input, const Tensor& output, int root,
                  const MaybeStream& stream = {}) const;
  Future<> Gather(const Tensor& input, const Tensor& output, int root,
                  Counts counts, const MaybeStream& stream = {}) const;

  // Gives each rank its part of the input of `root`. The others' is ignored.
  Future<> Scatter(const Tensor& input, const Tensor& output, int root,
                   const MaybeStream& stream = {}) const;
  Future<> Scatter(const Tensor& input, const Tensor& output, int root,
                   Counts counts, const MaybeStream& stream = {}) const;

  // Gives each rank its part of the reduction of the inputs.
  Future<> ReduceScatter(const Tensor& input, const Tensor& output,
                         ReduceOp op = ReduceOp::kSum,
                         const MaybeStream& stream = {}) const;
  Future<> ReduceScatter(const Tensor& input, const Tensor& output,
                         Counts counts, ReduceOp op = ReduceOp::kSum,
                         const MaybeStream& stream = {}) const;

  // Part j of rank i's input becomes part i of rank j's output. The two tensors
  // are apart.
  Future<> AllToAll(const Tensor& input, const Tensor& output,
                    const MaybeStream& stream = {}) const;
  Future<> AllToAll(const Tensor& input, const Tensor& output,
                    Counts input_counts, Counts output_counts,
                    const MaybeStream& stream = {}) const;

  // Succeeds once every rank has issued it and finished its earlier
  // collectives.
  Future<> Barrier(const MaybeStream& stream = {}) const;

  // A receive takes the oldest message from its peer that has its tag, which is
  // not negative. The two must have the same type and number of elements. A
  // send may not end until its receive is issued. They start in the order of
  // their issue, and do not wait for collectives.
  Future<> Send(const Tensor& tensor, int to, int tag = 0,
                const MaybeStream& stream = {}) const;
  Future<> Recv(const Tensor& tensor, int from, int tag = 0,
                const MaybeStream& stream = {}) const;

  // Receives from whichever rank sends first. Unless `sender` is null, it gets
  // that rank, and must last until the future is final.
  Future<> RecvFromAny(const Tensor& tensor, int* sender, int tag = 0,
                       const MaybeStream& stream = {}) const;

  // Sends and receives that progress together, in whatever order they are
  // listed.
  Future<> Batch(absl::Span<const PeerOp> operations,
                 const MaybeStream& stream = {}) const;

  // A new, independent group of these ranks, numbered in the order given. Each
  // of them calls this with the same list. Another rank need not, and gets
  // nothing.
  absl::StatusOr<std::optional<ProcessGroup>> Subgroup(
      absl::Span<const int> ranks, const SubgroupOptions& options = {}) const;

  // A collective that makes a subgroup of each color, numbered by `key` and
  // then by rank. A rank with no color gets nothing.
  absl::StatusOr<std::optional<ProcessGroup>> Split(
      std::optional<int> color, int key = 0,
      const SubgroupOptions& options = {}) const;

  // Gives the survivors of this group's failure a new group, in their old order
  // and with its settings. It fails this one if nothing has yet. Each survivor
  // calls it once, before it closes this group. It needs a live store.
  //
  // At most one new group goes on, whatever else is lost meanwhile. A rank that
  // comes too late for it gets Aborted.
  absl::StatusOr<ProcessGroup> Regroup(
      const RegroupOptions& options = {}) const;

  // For a group from one of those three: each member's rank in the parent.
  absl::Span<const int> parent_ranks() const;

  // How many collectives this rank has issued, and so the next one's number.
  uint64_t num_collectives() const;

  // This rank's last operations, and those pending.
  FlightRecord flight_record() const;

  // Fails the group with Cancelled, here at once and on the peers promptly. It
  // takes at most half a second, and may be called again and from any thread.
  void Abort(std::string_view reason) const;

  // Finishes pending work, refuses more, and returns the group's failure, if it
  // had one. The last group of a process that hosts the store also waits for
  // the other ranks to close theirs.
  absl::Status Close() const;

 private:
  class State;

  explicit ProcessGroup(std::shared_ptr<State> state)
      : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_PROCESS_GROUP_H_
