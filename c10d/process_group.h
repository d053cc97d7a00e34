// ProcessGroup, through which the processes of a job communicate, and the
// options for creating one. Most programs include c10d.h instead, which adds
// InitProcessGroup and the backends.

#ifndef TANDEM_C10D_PROCESS_GROUP_H_
#define TANDEM_C10D_PROCESS_GROUP_H_

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "tandem/allocator/stats.h"
#include "tandem/c10d/backend.h"        // IWYU pragma: export
#include "tandem/c10d/collective.h"     // IWYU pragma: export
#include "tandem/c10d/flight_record.h"  // IWYU pragma: export
#include "tandem/c10d/peer_op.h"        // IWYU pragma: export
#include "tandem/c10d/store/store.h"
#include "tandem/core/future.h"
#include "tandem/core/storage.h"
#include "tandem/core/tensor.h"

namespace tandem::c10d {

class ProcessGroup;

// Options for InitProcessGroup and ProcessGroup::Create.
struct InitOptions {
  // The time limit for creating the group, and for each operation. An
  // operation's time starts when its turn comes, not when it is issued.
  absl::Duration timeout = absl::Minutes(10);

  // Called with the new group, on the creating thread, before the creation
  // returns on any rank. Use it to store the group where code that a peer can
  // trigger, such as an RPC handler, will look for it.
  std::function<void(ProcessGroup)> publish;

  // This process's rank, and the number of ranks. Give both or neither. By
  // default they come from the launcher's variables, such as RANK and
  // WORLD_SIZE.
  std::optional<int> rank;
  std::optional<int> size;

  // The store through which the ranks find each other. By default it is the TCP
  // store at MASTER_ADDR and MASTER_PORT, which rank 0 hosts unless the
  // launcher does.
  std::shared_ptr<Store> store;

  // Distinguishes groups that are created at the same time on one store.
  std::string name = "default";

  // Creates the backend. ProcessGroup::Create requires it; InitProcessGroup has
  // a default.
  BackendFactory backend;

  // If set, replaces `timeout` for the creation of the group and its subgroups.
  std::optional<absl::Duration> creation_timeout;

  // If the group fails, each rank that learns of it adds its flight record to
  // one trace file in this folder, which is created if it is missing. The
  // default is TANDEM_FLIGHT_RECORD_DIR. With neither, nothing is written.
  std::string flight_record_folder;

  // The host of the server behind `store`, if it has one. In a group that spans
  // hosts, each rank then listens on the address from which it reaches that
  // host, as it does with MASTER_ADDR: see NetworkOptions.
  std::optional<std::string> store_host;

  // Whether to join a job of this `name` that is already running, in place of
  // creating its first group. The process waits until the members admit it with
  // ProcessGroup::Grow, which also decides its rank. By default it joins if
  // TANDEM_JOIN is 1 and no `rank` is given.
  std::optional<bool> join;
};

// Options for ProcessGroup::Subgroup and Split. A subgroup inherits the
// parent's timeout and backend unless they are given here.
struct SubgroupOptions {
  // The time limit for each of the subgroup's operations.
  std::optional<absl::Duration> timeout;

  // See InitOptions::publish.
  std::function<void(ProcessGroup)> publish;

  // Needed only to create two subgroups of the same ranks at the same time.
  std::string name;

  BackendFactory backend;
};

// Options for ProcessGroup::Regroup.
struct RegroupOptions {
  // The timeout of Regroup: how long to wait for a rank that is not known to be
  // lost, and then again for the new group to form. It must cover the time that
  // a rank may take to notice the failure, such as the computation between two
  // of its calls.
  absl::Duration patience = absl::Seconds(30);

  // Regroup fails with FailedPrecondition if fewer ranks than this survive.
  int min_size = 1;

  // See InitOptions::publish. If a rank is lost while the new group forms, it
  // is called again with the group of the next attempt.
  std::function<void(ProcessGroup)> publish;
};

// Options for ProcessGroup::Grow.
struct GrowOptions {
  // Processes are admitted only until the group has this many ranks. The rest
  // go on waiting, as spares.
  int max_size = std::numeric_limits<int>::max();

  // These are as in RegroupOptions, since members may be lost meanwhile.
  // `min_size` does not count the processes that join, so Grow fails at once in
  // a group that is smaller.
  absl::Duration patience = absl::Seconds(30);
  int min_size = 1;
  std::function<void(ProcessGroup)> publish;

  // Called on every rank once a process is known to wait, while the old group
  // still works. It may issue collectives, as for saving a checkpoint.
  std::function<absl::Status()> before_admitting;
};

// A set of processes, called ranks, that run collectives together and send
// tensors to each other. Operations are asynchronous: each returns a Future,
// which is final once the operation has succeeded or failed.
//
// Order. Every rank must issue the same collectives in the same order. The
// ranks' calls are compared every time, and a difference fails the group.
//
// Tensors. An operation keeps its tensors alive until its future is final.
// Until then, only later collectives of this group may use their elements.
// Tensors may be strided or empty. Their shapes do not matter: elements are
// taken in row-major order.
//
// Streams. An operation starts after the work queued so far on `stream`, which
// is by default the stream of its first tensor that is on a device. Later work
// is not ordered after the operation until you call WaitOn on its future.
//
// Failures. A failure ends all pending work on all ranks, and leaves the group
// permanently failed:
//
//   FailedPrecondition  the ranks disagree
//   Unavailable         a peer died, or closed too soon
//   DeadlineExceeded    a peer did not arrive
//   Cancelled           a rank aborted
//
// RanksAtFault, in fault.h, returns the ranks that such an error blames. A call
// with a wrong argument fails at once with InvalidArgument, and a call that the
// backend cannot do with Unimplemented. If the refused call is a collective,
// the group survives only if every rank refused it.
//
// A ProcessGroup is a copyable, thread-safe handle. Dropping the last handle
// closes the group, and waits up to five seconds for that; work that is still
// pending then continues in the background. If a callback on one of Tandem's
// threads drops the last handle, it does not wait: the process's exit does.
class ProcessGroup {
 public:
  // Numbers of elements, indexed by rank.
  using Counts = absl::Span<const int64_t>;

  using MaybeStream = std::optional<Stream>;

  // Joins a group, and returns once it is usable on every rank. Unlike
  // InitProcessGroup in c10d.h it has no default backend, so a program links
  // only the backend that it names in `options`.
  static absl::StatusOr<ProcessGroup> Create(const InitOptions& options);

  int rank() const;
  int size() const;
  std::string_view backend_name() const;

  // Returns the group's members, indexed by rank. The first call reads them
  // from the store, unless the backend has already done so.
  absl::StatusOr<absl::Span<const Member>> members() const;

  // Returns a view of the store with keys that only this group's members see.
  // They are deleted when Regroup or Grow replaces the group, and are otherwise
  // the program's to delete.
  absl::StatusOr<std::shared_ptr<Store>> store() const;

  // Returns how many threads this rank can keep busy without taking cores from
  // the other ranks on its host. The result is at least 1.
  int cores_per_rank() const;

  // Returns an allocator of the memory on which this group's collectives are
  // fastest.
  Allocator allocator() const;

  // Returns the counters of allocator() on this rank. They are all zero if the
  // group has no memory of its own, because its backend uses the heap.
  ::tandem::allocator::Stats memory_stats() const;

  // Returns the memory that allocator() has cached on this rank to the system,
  // as CachingAllocator::Trim does. It is not a collective, and it works on a
  // failed or closed group too.
  void TrimMemory() const;

  // Replaces `tensor` with its reduction over all ranks. Every rank gets the
  // same bits.
  Future<> AllReduce(const Tensor& tensor, ReduceOp op = ReduceOp::kSum,
                     const MaybeStream& stream = {}) const;

  // Reduces each of `tensors` over all ranks, packed into one operation. They
  // must have the same element type. They may share memory, as tied weights do,
  // if they share it in the same way on every rank.
  Future<> AllReduce(absl::Span<const Tensor> tensors,
                     ReduceOp op = ReduceOp::kSum,
                     const MaybeStream& stream = {}) const;

  // Replaces `tensor` on rank `root` with its reduction over all ranks. The
  // other ranks' tensors do not change.
  Future<> Reduce(const Tensor& tensor, int root, ReduceOp op = ReduceOp::kSum,
                  const MaybeStream& stream = {}) const;

  // Replaces `tensor` on every rank with the tensor of rank `root`.
  Future<> Broadcast(const Tensor& tensor, int root,
                     const MaybeStream& stream = {}) const;

  // In AllGather, Gather, Scatter and ReduceScatter, one tensor is this rank's
  // part, and the other is the whole: all ranks' parts, in order of rank. The
  // parts have equal sizes, or those in `counts`, which every rank must give.
  // The two tensors must not overlap, unless the part is exactly this rank's
  // slice of the whole.

  // Concatenates the ranks' inputs into `output` on every rank.
  Future<> AllGather(const Tensor& input, const Tensor& output,
                     const MaybeStream& stream = {}) const;
  Future<> AllGather(const Tensor& input, const Tensor& output, Counts counts,
                     const MaybeStream& stream = {}) const;

  // Concatenates the ranks' inputs into `output` on rank `root`. The other
  // ranks' `output` is ignored.
  Future<> Gather(const Tensor& input, const Tensor& output, int root,
                  const MaybeStream& stream = {}) const;
  Future<> Gather(const Tensor& input, const Tensor& output, int root,
                  Counts counts, const MaybeStream& stream = {}) const;

  // Copies part i of the `input` of rank `root` into the `output` of rank i.
  // The other ranks' `input` is ignored.
  Future<> Scatter(const Tensor& input, const Tensor& output, int root,
                   const MaybeStream& stream = {}) const;
  Future<> Scatter(const Tensor& input, const Tensor& output, int root,
                   Counts counts, const MaybeStream& stream = {}) const;

  // Reduces `input` over all ranks, and puts part i of the result in the
  // `output` of rank i.
  Future<> ReduceScatter(const Tensor& input, const Tensor& output,
                         ReduceOp op = ReduceOp::kSum,
                         const MaybeStream& stream = {}) const;
  Future<> ReduceScatter(const Tensor& input, const Tensor& output,
                         Counts counts, ReduceOp op = ReduceOp::kSum,
                         const MaybeStream& stream = {}) const;

  // Copies part j of rank i's `input` into part i of rank j's `output`. The
  // parts have equal sizes, or those in the counts. The two tensors must not
  // overlap.
  Future<> AllToAll(const Tensor& input, const Tensor& output,
                    const MaybeStream& stream = {}) const;
  Future<> AllToAll(const Tensor& input, const Tensor& output,
                    Counts input_counts, Counts output_counts,
                    const MaybeStream& stream = {}) const;

  // Returns a future that succeeds once every rank has issued the barrier and
  // finished its earlier collectives.
  Future<> Barrier(const MaybeStream& stream = {}) const;

  // Issues any of the collectives above, in its general form.
  Future<> Issue(const Collective& collective,
                 const MaybeStream& stream = {}) const;

  // Send and Recv move one tensor between two ranks. A receive takes the oldest
  // message from its peer that has its tag, and both must have the same element
  // type and count. A tag must not be negative. A send might not finish until
  // its receive is issued. Sends and receives start in the order of their
  // issue, and on a host backend they do not wait for collectives.
  Future<> Send(const Tensor& tensor, int to, int tag = 0,
                const MaybeStream& stream = {}) const;
  Future<> Recv(const Tensor& tensor, int from, int tag = 0,
                const MaybeStream& stream = {}) const;

  // Receives from whichever rank sends with `tag` first. If `sender` is not
  // null, that rank is stored there, so it must stay valid until the future is
  // final.
  Future<> RecvFromAny(const Tensor& tensor, int* sender, int tag = 0,
                       const MaybeStream& stream = {}) const;

  // Issues several sends and receives as one operation. They progress together,
  // so the order in which they are listed cannot cause a deadlock. The sends
  // carry the data as it was before the batch, so a tensor may be both sent and
  // received. Two receives must not overlap.
  Future<> Batch(absl::Span<const PeerOp> operations,
                 const MaybeStream& stream = {}) const;

  // Creates a new, independent group of `ranks`, numbered in the order given.
  // Each listed rank must call it with the same list, and blocks until all
  // have. A rank that is not listed need not call it, and gets nullopt if it
  // does.
  absl::StatusOr<std::optional<ProcessGroup>> Subgroup(
      absl::Span<const int> ranks, const SubgroupOptions& options = {}) const;

  // Creates a subgroup for each `color`, and returns this rank's. It is a
  // collective, so every rank must call it. A subgroup's ranks are numbered by
  // `key`, and then by their rank here. A rank with no colour gets nullopt.
  absl::StatusOr<std::optional<ProcessGroup>> Split(
      std::optional<int> color, int key = 0,
      const SubgroupOptions& options = {}) const;

  // Creates a new group from the survivors of this group's failure, in their
  // old order and with the old settings. If this group has not failed, Regroup
  // fails it. Each survivor calls it once, before it closes this group. The
  // store must still be running.
  //
  // At most one new group results, even if more ranks are lost meanwhile. A
  // rank that comes too late to be in it gets Aborted.
  absl::StatusOr<ProcessGroup> Regroup(
      const RegroupOptions& options = {}) const;

  // Admits the processes that are waiting to join: see InitOptions::join. It is
  // a collective, so every rank must call it at the same point.
  //
  // If none is waiting, it returns nullopt. That costs one allreduce of a byte,
  // and does not wait for the store. Otherwise it closes this group, and
  // returns a new one: the members in their old order, and then those that
  // joined. A send or receive that is still pending is cancelled.
  //
  // After an error the group has failed. If that was in the allreduce or in
  // `before_admitting`, call Regroup, which gives the same group as Grow does
  // on other ranks. Later on Grow itself does without lost ranks, so its errors
  // are those of Regroup, and as final.
  absl::StatusOr<std::optional<ProcessGroup>> Grow(
      const GrowOptions& options = {}) const;

  // Returns each member's rank in the parent group, for a group that came from
  // Subgroup, Split, Regroup or Grow; or -1 for a member that has just joined.
  // It is empty for any other group, and so in the process that joined.
  absl::Span<const int> parent_ranks() const;

  // Returns this group's number in its job. The first group has epoch 0, and
  // each group from Regroup or Grow has a higher one than its parent.
  int64_t epoch() const;

  // Returns the size of the job's first group.
  int initial_size() const;

  // Replaces InitOptions::timeout on this rank, for the operations whose turn
  // has not come yet. Subgroups do not inherit the change.
  absl::Status SetTimeout(absl::Duration timeout) const;

  // Returns how many collectives this rank has issued, which is also the next
  // one's sequence number.
  uint64_t num_collectives() const;

  // Returns this rank's most recent operations, and those that are pending.
  FlightRecord flight_record() const;

  // Returns an error if a peer is known to have died, or a rank to have failed
  // the group. It neither waits nor communicates, so a program can poll it
  // while it waits for its peers by other means.
  absl::Status CheckPeers() const;

  // Fails the group with Cancelled: on this rank at once, and on the peers
  // promptly. It takes at most half a second, unless a GPU's driver blocks the
  // group: see docs/guides/process-groups.md. It may be called repeatedly and
  // from any thread.
  void Abort(std::string_view reason) const;

  // Refuses new work, waits for pending work, and returns the group's failure
  // if it had one. In the process that hosts the store, closing the last group
  // also waits for the other ranks to close theirs.
  absl::Status Close() const;

  // Works like Close, but aborts the group if work is still pending after
  // `grace_period`. If this process hosts the store, it waits for the other
  // ranks at most a second longer. It suits a process that must exit whatever
  // its peers do.
  absl::Status CloseOrAbort(absl::Duration grace_period) const;

 private:
  class State;

  explicit ProcessGroup(std::shared_ptr<State> state)
      : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_PROCESS_GROUP_H_
