#ifndef TANDEM_C10D_NCCL_ORDERING_AGREEMENT_H_
#define TANDEM_C10D_NCCL_ORDERING_AGREEMENT_H_

#include <deque>
#include <vector>

#include "absl/status/status.h"
#include "tandem/c10d/net/failure_detector.h"
#include "tandem/c10d/operation.h"

namespace tandem::c10d::nccl {

// Compares the ranks' calls through the failure detector, while NCCL runs them.
// NCCL checks nothing itself: ranks that differ hang, or get wrong results.
//
// Thread-compatible.
class Agreement {
 public:
  Agreement(FailureDetector& detector, int rank)
      : detector_(detector), rank_(rank), peers_(detector.members().size()) {}

  // Tells the peers of it. It stays valid while it is pending.
  void Announce(Operation& operation);

  // Compares, oldest first, the operations that the peers have announced too.
  absl::Status Compare();

  bool IsPending(const Operation& operation) const;

  // The ranks that have not announced the oldest pending operation.
  std::vector<int> Stragglers() const;

 private:
  // What a peer has announced and this rank has not yet compared. Sends and
  // receives pair up in the order of their issue.
  struct Peer {
    std::deque<Signature> collectives;
    std::deque<Signature> sends;
    std::deque<Signature> receives;
  };

  absl::Status CompareTransfer(Transfer& transfer);

  FailureDetector& detector_;
  const int rank_;
  std::vector<Peer> peers_;  // By rank.
  std::deque<Operation*> pending_;
};

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_ORDERING_AGREEMENT_H_
