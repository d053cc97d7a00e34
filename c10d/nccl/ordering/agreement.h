#ifndef TANDEM_C10D_NCCL_ORDERING_AGREEMENT_H_
#define TANDEM_C10D_NCCL_ORDERING_AGREEMENT_H_

#include <array>
#include <cstdint>
#include <deque>
#include <set>
#include <vector>

#include "absl/status/status.h"
#include "tandem/c10d/net/failure_detector.h"
#include "tandem/c10d/operation.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::nccl {

// Checks that the ranks issue matching operations. NCCL checks nothing itself:
// ranks that differ hang, or get wrong results.
//
// Each rank announces its operations over the failure detector's connections,
// so the comparison overlaps with NCCL's work and does not delay the launch. A
// collective is announced to every peer, and a transfer to its one peer. An
// operation is pending from Announce until Compare has matched it with those
// peers' announcements. It is unconfirmed until TryToConfirm accepts it.
//
// An aborted kernel may still signal its peers' kernels, which then finish with
// invalid data. So a rank that fails first withdraws its unconfirmed
// operations, and its peers no longer confirm their side of those.
//
// Thread-safe, and makes no call to the GPU's driver.
class Agreement {
 public:
  Agreement(FailureDetector& detector, int rank)
      : detector_(detector), rank_(rank), peers_(detector.members().size()) {}

  // Tells the peers of `operation` and makes it pending. It must stay valid for
  // as long as it is pending. Operations are announced in the order of their
  // sequence numbers.
  void Announce(Operation& operation);

  // Compares pending operations with the peers' announcements, oldest first,
  // and stops at the first that a peer has not announced yet. Returns
  // FailedPrecondition if the ranks disagree. Never blocks.
  absl::Status Compare();

  // Confirms `operation`, whose kernel has ended, and returns true, unless it
  // is still pending or a peer has withdrawn it, as of the last Compare.
  bool TryToConfirm(const Operation& operation);

  bool HasUnconfirmed() const;

  // Returns how many operations the ranks have agreed on.
  uint64_t CountAgreed() const;

  // Does as Compare, and also fails if a peer has closed the group without
  // issuing its side of the oldest pending operation.
  absl::Status CompareAndCheckForClosedPeers();

  // Does FailureDetector::BlameStragglers for `operation`, or if that is null,
  // for the oldest pending one. Other calls block meanwhile.
  absl::Status BlameStragglers(const Operation* operation);

  // Withdraws the unconfirmed operations, forgets the pending ones, and reports
  // `cause` to the peers. No later operation is announced. Only the first call
  // has an effect.
  void Fail(const absl::Status& cause);

 private:
  // What one rank has announced and this rank has not yet compared, oldest
  // first. Sends and receives pair up in the order of their issue. A transfer
  // is announced as a Signature whose `count` is its size in bytes.
  struct Peer {
    std::deque<Signature> collectives;
    std::deque<Signature> sends;
    std::deque<Signature> receives;

    // This rank's sends to that rank and receives from it that belong to the
    // oldest pending operation and have not been compared, in their order.
    std::deque<Transfer*> own_sends;
    std::deque<Transfer*> own_receives;

    bool has_withdrawn_transfers = false;
  };

  // Implements Compare.
  absl::Status CompareLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Returns the ranks that, as of the last Compare, have not announced their
  // side of the oldest pending operation.
  std::vector<int> Stragglers() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Adds the transfers of the oldest pending operation, if there is one, to
  // their peers' `own_sends` and `own_receives`. A batch is thus read once,
  // however many calls to Compare it takes.
  void QueueOwnTransfers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Compares `own` transfers with a peer's `notes` of those in the opposite
  // direction, until either runs out. It removes each pair that fits, and marks
  // the transfer done.
  absl::Status CompareTransfers(std::deque<Transfer*>& own,
                                std::deque<Signature>& notes) const;

  FailureDetector& detector_;
  const int rank_;

  mutable Mutex mutex_;
  // Indexed by rank. This rank's entry holds its own pending collectives.
  std::vector<Peer> peers_ ABSL_GUARDED_BY(mutex_);
  // Oldest first.
  std::deque<Operation*> pending_ ABSL_GUARDED_BY(mutex_);
  // The sequence number below which the ranks have agreed on all operations.
  // Sends and receives (index 0) and collectives (1) are numbered separately.
  std::array<uint64_t, 2> agreed_below_ ABSL_GUARDED_BY(mutex_) = {};

  // The sequence numbers of the unconfirmed collectives, and the number of
  // other unconfirmed operations.
  std::set<uint64_t> unconfirmed_collectives_ ABSL_GUARDED_BY(mutex_);
  uint64_t unconfirmed_transfers_ ABSL_GUARDED_BY(mutex_) = 0;
  // The lowest sequence number of a collective that a peer has withdrawn.
  uint64_t first_withdrawn_ ABSL_GUARDED_BY(mutex_) = UINT64_MAX;
  bool has_failed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_ORDERING_AGREEMENT_H_
