#ifndef TANDEM_C10D_RPC_AGENT_REFERENCES_H_
#define TANDEM_C10D_RPC_AGENT_REFERENCES_H_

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

// Counts who holds the values that this worker owns, and passes references on.
//
// An owner counts a holder when it sends it a reference. If another holder
// sends it, the receiver tells the owner, and the sender pins its own hold
// until the owner has answered. The holds of a worker that is gone are dropped
// only when every other has read its last message, since that may have passed
// one on.
//
// Thread-safe.
class References {
 public:
  References(int rank, int size, const Network& network)
      : rank_(rank), network_(network), heard_gone_(size) {}

  std::shared_ptr<Hold> Keep(Kept kept, std::weak_ptr<Router> router);
  void LetGo(const Hold& hold) const;

  // For a frame that is about to be sent, and one that has come. Null is a
  // value that has been freed.
  ReferenceEntry Export(const std::shared_ptr<Hold>& hold, int to);
  absl::StatusOr<std::shared_ptr<Hold>> Import(const ReferenceEntry& entry,
                                               int from,
                                               std::weak_ptr<Router> router);

  // Takes the frames from kAcquire to kGone.
  absl::Status OnFrame(int from, const Frame& frame);
  void OnLost(int peer);

  // At shutdown.
  void Clear();

 private:
  struct Loan {
    std::shared_ptr<Hold> hold;
    std::map<int, int64_t> counts;  // By holder.
  };

  struct Pin {
    std::shared_ptr<Hold> hold;
    int receiver;
  };

  // Holds that must end after the lock.
  using Dropped = std::vector<std::shared_ptr<Hold>>;

  void Send(uint64_t to, Frame frame) const;
  void DropHoldsOfTheLost(Dropped& dropped)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int rank_;
  const Network& network_;
  Mutex mutex_;
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;  // Of values and pins.
  absl::flat_hash_map<uint64_t, Loan> loans_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, Pin> pins_ ABSL_GUARDED_BY(mutex_);
  std::set<uint64_t> lost_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::set<uint64_t>> heard_gone_
      ABSL_GUARDED_BY(mutex_);  // By each peer.
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_AGENT_REFERENCES_H_
