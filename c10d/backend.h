// The interface between ProcessGroup and the code that moves its bytes.
// examples/custom_backend is a complete backend in one file, and
// docs/guides/writing-a-backend.md is the guide to writing one.

#ifndef TANDEM_C10D_BACKEND_H_
#define TANDEM_C10D_BACKEND_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/doorbell.h"     // IWYU pragma: export
#include "tandem/c10d/event_count.h"  // IWYU pragma: export
#include "tandem/c10d/member.h"       // IWYU pragma: export
#include "tandem/c10d/operation.h"    // IWYU pragma: export
#include "tandem/c10d/store/store.h"  // IWYU pragma: export
#include "tandem/core/deadline.h"
#include "tandem/core/storage.h"

namespace tandem::c10d {

// What a call to Backend::Advance achieved.
enum class Progress {
  // Nothing moved, and nothing can until a peer, a device or one of the
  // backend's own threads acts. The group may sleep on Backend::doorbell().
  kStalled,
  // Something moved, but the operation is not finished. The group calls Advance
  // again without pausing.
  kMoved,
  // All of the operation is queued on Backend::stream(). Only a device backend
  // returns this.
  kQueued,
  // The operation has succeeded, and its bytes will not be touched again.
  kDone,
};

// Moves the bytes of one group between its ranks.
//
// The front end (ProcessGroup and its scheduler) validates the arguments, packs
// and stages the tensors into contiguous bytes, orders the operations, waits
// for them and enforces their deadlines. A backend is a state machine that the
// front end advances. The interface therefore requires no thread, and the shm
// backend has none. A backend over a library that blocks, as gloo is, makes the
// blocking calls on threads of its own and notifies doorbell() when they end.
//
// A host backend works on memory that the CPU can address. A device backend
// overrides stream(), and queues its work there. The calls for an operation
// are:
//
//   host:    Supports, Begin, Advance until kDone
//   device:  Supports, Expect, Begin, Advance until kQueued; then, once the
//            stream has passed the operation, Advance until kDone
//
// A host backend has at most one collective in progress, beside any number of
// operations that send and receive. A device backend is given operations of
// both kinds in one order, and each is begun once the previous one is kQueued.
//
// Threads. The front end may call the const methods, doorbell() and Interrupt
// from any thread, so they may overlap any other call. It calls the others
// under the group's lock, so those never overlap. They run on whichever thread
// is advancing the group: one that issues, polls or waits for an operation, one
// that aborts or closes the group, or the group's helper thread. No method may
// call back into the group.
//
// No method may throw. Only BlameStragglers, Fail and Close may block, and only
// for a bounded time.
class Backend {
 public:
  // Runs on any thread, once the group and all its futures are gone. That may
  // be long after Close.
  virtual ~Backend() = default;

  // Returns a short name such as "shm", for ProcessGroup::backend_name() and
  // for error messages.
  virtual std::string_view name() const = 0;

  // Returns Unimplemented if the backend cannot do `operation`. The caller then
  // gets that error, and the operation is never begun.
  //
  // Called during the call that issues the operation, after validation. The
  // operation has no sequence number yet, and its bytes may not be ready. Every
  // backend must accept OpKind::kRefused.
  virtual absl::Status Supports(const Operation& /*operation*/) const {
    return absl::OkStatus();
  }

  // Returns the allocator of the memory on which the backend is fastest. Users
  // get it from ProcessGroup::allocator(), and the front end packs tensors into
  // memory from it. The default is ordinary CPU memory.
  virtual Allocator allocator() const { return {}; }

  // Returns the stream of a device backend, which must never change. The bytes
  // of every operation are then on that stream's device, and are ready only in
  // the stream's order: the front end makes the stream wait for them before it
  // calls Begin. The default, the CPU's stream, makes this a host backend.
  virtual Stream stream() const { return {}; }

  // Returns whether a device backend's operations can be captured in a CUDA
  // graph. If so, it must queue one that is_captured() on its `capture_stream`,
  // and not on stream(). The calls for it are the same as for any other.
  virtual bool CanCapture() const { return false; }

  // Announces `operation` to a device backend early, so that the backend can
  // start to compare signatures with its peers. It is called while the user
  // issues the operation, which may be long before Begin. The operation already
  // has its sequence number. A host backend never gets this call.
  virtual void Expect(Operation& /*operation*/) {}

  // Returns the event count on which the front end sleeps while every operation
  // is stalled. It must be the same object on every call.
  //
  // The backend, or a peer that shares its memory, must call NotifyAll on it
  // when a stalled operation may be able to move, and when a peer has failed.
  // Without a notification the front end polls only every 50 ms. The front end
  // notifies the event count too, to wake its own threads.
  virtual EventCount& doorbell() = 0;

  // Starts `operation`. Called once for each, just before its first Advance.
  // Collectives are begun in the order of their issue, and so are sends and
  // receives. Begin cannot fail: the next Advance reports any error.
  //
  // `operation` stays valid, at the same address, until Advance has returned
  // kDone for it or Fail is called.
  virtual void Begin(Operation& operation) = 0;

  // Does a bounded amount of the work of `operation`, and returns how far it
  // got. Called until it returns kDone or the group fails. Returning an error
  // fails the group: the front end calls Fail with it.
  //
  // Before an operation is kDone, a collective must pass CheckAgreement on the
  // signatures of all ranks, and each transfer must pass Transfer::CheckFit. A
  // host backend must make those checks before it uses any data from a peer.
  virtual absl::StatusOr<Progress> Advance(Operation& operation) = 0;

  // An optional optimisation for a host backend. Return true if a stalled
  // Advance only reads memory, and a small collective takes about a microsecond
  // when the peers are there. The front end then polls for that long in the
  // call that issues one, and polls several times each time it takes its lock.
  virtual bool IsCheapToPoll() const { return false; }

  // An optional optimisation: returning true lets the front end skip advancing
  // the other pending sends and receives, so that a poll costs one call however
  // many there are. Return true only if the last Advance of one of them made
  // all the progress that is possible on the rest, and finished none of those.
  // Returning false is always correct.
  virtual bool AreTransfersQuiet() { return false; }

  // An optional optimisation for a host backend, with which the front end finds
  // the finished sends and receives without advancing each pending one in turn.
  // Called once, before the first Begin. Returning false is always correct.
  //
  // A backend that returns true promises two things. Advancing any unfinished
  // send or receive moves all the pending ones. And Begin and Advance append to
  // `finished` each operation whose last transfer they finish, except that an
  // Advance which returns kDone need not append its own. The front end still
  // advances each such operation, and removes entries between calls.
  virtual bool ReportFinishedTo(std::vector<const Operation*>& /*finished*/) {
    return false;
  }

  // Returns an error if a peer has reported a failure, has died (Member::Died),
  // or has closed the group although an operation in progress needs it
  // (Member::ClosedTooSoon).
  //
  // Called before each sleep, and so at least every 50 ms while work is
  // stalled. The error fails the group only if no operation moves afterwards,
  // since the peer may have done its part first. It is also called with nothing
  // pending, and after Close.
  virtual absl::Status CheckPeers() = 0;

  // Returns whether the peer `rank` is known to have died or closed the group.
  // ProcessGroup::Regroup and Grow call it, the first after Fail, so as not to
  // wait for that peer. It is never asked about this rank itself.
  virtual bool HasLeft(int /*rank*/) const { return false; }

  // Returns a DeadlineExceeded error that names the ranks which hold up
  // `operation`. Member::Absent, JoinFaults and Operation::BlameAwaitedPeers
  // build such errors.
  //
  // Called at most once, when `operation` has passed its deadline. Fail
  // follows. On a device backend, the operation may not have been begun.
  virtual absl::Status BlameStragglers(const Operation& operation) = 0;

  // Fails the group permanently. It must tell the peers `cause`, for their
  // CheckPeers or Advance to return; EncodeStatus keeps the ranks at fault. It
  // must also ensure that nothing, in this process or another, touches the
  // bytes of any operation again, because the front end releases them next. On
  // a device, queued work may touch them until Close has returned and the
  // stream has passed that work.
  //
  // Called at most once, for the group's first error, whether it came from the
  // backend, a deadline or an abort. No operation is begun or advanced
  // afterwards.
  virtual void Fail(const absl::Status& cause) = 0;

  // Is called without the lock, from any thread, when the user aborts a group
  // that has work pending. Fail normally follows. The lock's holder may be
  // blocked in a device's driver until the backend's queued work ends, so a
  // device backend should make that work end. It must not block.
  virtual void Interrupt(const absl::Status& /*cause*/) {}

  // Tells the peers that this rank will begin nothing more, so that they do not
  // take its exit for a death.
  //
  // Called once, when no operation is pending, and perhaps after Fail. Of the
  // methods that run under the lock, only CheckPeers follows it.
  virtual void Close() = 0;
};

// What a BackendFactory is given to find its peers while the group is being
// created. It is valid until the factory returns.
//
// Thread-compatible.
class BackendContext {
 public:
  virtual ~BackendContext() = default;

  // This process's rank in the new group, and the number of ranks.
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Returns all members of the group, indexed by rank. The first call reads
  // them from the store. A backend that needs them later must copy them.
  virtual absl::StatusOr<absl::Span<const Member>> members() = 0;

  // Returns the time by which the group's creation must have ended. It bounds
  // every wait in the factory.
  virtual Deadline deadline() const = 0;

  // Returns the timeout of the group's operations. The front end enforces it,
  // so a backend needs it only to act while the front end is blocked.
  virtual absl::Duration timeout() const { return absl::InfiniteDuration(); }

  // Gathers one `value` from every rank through the store, and returns them
  // all, indexed by rank. It blocks until every rank has called it, so all must
  // call it equally often. It fails if any rank gives up on the group.
  virtual absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view value) = 0;

  // Returns a view of the store with keys that only this group sees. The
  // backend may keep it, and must delete the keys that it sets.
  virtual std::shared_ptr<Store> store() const = 0;

  // Returns the store's host (MASTER_ADDR), or nullopt if the store was given
  // in the options and not named by the environment.
  virtual std::optional<std::string> store_host() const = 0;
};

// Creates one rank's backend. It runs on every rank once all have arrived, on
// the thread that creates the group, and may block. An error fails the creation
// on all ranks. Subgroups, Regroup and Grow call the factory again, each time
// with a new context.
using BackendFactory =
    std::function<absl::StatusOr<std::unique_ptr<Backend>>(BackendContext&)>;

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_BACKEND_H_
