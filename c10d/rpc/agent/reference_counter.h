#ifndef TANDEM_C10D_RPC_AGENT_REFERENCE_COUNTER_H_
#define TANDEM_C10D_RPC_AGENT_REFERENCE_COUNTER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "tandem/c10d/rpc/router.h"
#include "tandem/c10d/rpc/transport/network.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::rpc::internal {

// One worker's side of the distributed reference counting behind Remote.
//
// The owner of a value keeps it alive while it has a Remote of its own, or
// counts any borrower: another worker that holds a reference. Each reference
// that a borrower receives becomes one RemoteReference, adds one to that
// borrower's count, and sends one kRelease to the owner when it is destroyed.
//
// The count must not reach zero while a reference is held or in transit. Frames
// keep their order on one link but not across links, so there are three ways of
// passing a reference:
//
//   1. Owner to borrower. The owner counts the borrower before sending.
//   2. Borrower to owner. Nothing is counted: the frame reaches the owner
//      before the borrower's kRelease, which follows it on the same link.
//   3. Borrower A to borrower B. A's kRelease could reach the owner before any
//      news of B, so A pins its own reference until B has been counted:
//
//        A  --- the reference, pin p --->  B      A pins its reference
//        B  --- kAcquire, A, p --------->  owner  the owner counts B
//        A  <-- kUnpin, p ---------------  owner  A drops the pin
//
// A worker that is lost, by dying or shutting down, sends no more kRelease. The
// owner cannot drop that worker's counts at once: the worker may have been
// pinning a reference that it had passed on, whose kAcquire has yet to arrive.
// So the owner waits for a kLossReport from every remaining worker, which
// Membership gathers. A report floods, and so may overtake a kAcquire on the
// direct link. A worker therefore reports only after two steps. First it reads
// the last frame of each lost worker, which sends every kAcquire that those
// frames cause. Then it has the owners confirm that they have handled all its
// frames so far. The owner reports too, so no frame from a lost worker can add
// to a count once the reports are complete.
//
// A pin is dropped as soon as its receiver or the value's owner is lost. That
// leaves one gap: if B passes the reference on to C and dies before the owner
// has counted B, A drops its pin, and the value may be freed before C is
// counted. Reading a freed value gives NotFound.
//
// Thread-safe. Frames may be sent under `mutex_`, but references are destroyed
// only after it is released, since that may run a value's destructor.
class ReferenceCounter {
 public:
  ReferenceCounter(int rank, int size, const Network& network)
      : rank_(rank), size_(size), network_(network) {}

  // Gives `owned` an id, and returns the owner's reference to it.
  std::shared_ptr<RemoteReference> Keep(OwnedValue owned,
                                        std::weak_ptr<AgentInterface> agent);

  // Sends kRelease for a borrowed reference that is being destroyed.
  void Release(const RemoteReference& reference) const;

  // Accounts for a reference that is about to be sent to rank `to`, by counting
  // or pinning it, and returns its entry for the frame.
  ReferenceEntry Export(const std::shared_ptr<RemoteReference>& reference,
                        int to);

  // Returns the reference for an entry received from rank `from`, and sends
  // kAcquire if that rank is not the owner. Returns null if this worker owned
  // the value and has freed it.
  absl::StatusOr<std::shared_ptr<RemoteReference>> Import(
      const ReferenceEntry& entry, int from,
      std::weak_ptr<AgentInterface> agent);

  // Handles a kAcquire, kUnpin or kRelease frame.
  absl::Status OnFrame(int from, const Frame& frame);

  // Handles the loss of `peer`, after its last frame: drops the pins that are
  // no longer needed.
  void OnLost(int peer);

  // Removes the counts of the `lost` workers, which every remaining worker has
  // reported, and frees the values that have no borrower left.
  void DropBorrowers(absl::Span<const int> lost);

  // Drops all counts and pins, and keeps any more from being added. For
  // shutdown.
  void Clear();

 private:
  // The borrowers of one value that this worker owns.
  struct Borrowers {
    std::shared_ptr<RemoteReference> reference;  // Keeps the value alive.
    std::map<int, int64_t> counts;  // References held, by borrower's rank.
  };

  // A borrowed reference that this worker has passed on, and keeps until the
  // owner has counted the receiver.
  struct Pin {
    std::shared_ptr<RemoteReference> reference;
    int receiver;
  };

  // References to destroy after `mutex_` is released. Declare it before the
  // lock.
  using Dropped = std::vector<std::shared_ptr<RemoteReference>>;

  // Sends `frame` to rank `to`, unless that is this worker.
  void Send(uint64_t to, Frame frame) const;

  const int rank_;
  const int size_;
  const Network& network_;
  Mutex mutex_;

  // The last id given to a value or a pin.
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;

  // The borrowers of each value that has any, by value id.
  absl::flat_hash_map<uint64_t, Borrowers> borrowers_ ABSL_GUARDED_BY(mutex_);

  // The pins that await kUnpin, by pin id.
  absl::flat_hash_map<uint64_t, Pin> pins_ ABSL_GUARDED_BY(mutex_);

  // The ranks whose links to this worker have closed.
  std::set<uint64_t> lost_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_AGENT_REFERENCE_COUNTER_H_
