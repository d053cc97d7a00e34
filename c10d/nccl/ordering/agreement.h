#ifndef TANDEM_C10D_NCCL_ORDERING_AGREEMENT_H_
#define TANDEM_C10D_NCCL_ORDERING_AGREEMENT_H_

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "absl/status/status.h"
#include "tandem/c10d/algorithms/topology.h"
#include "tandem/c10d/nccl/ordering/note.h"
#include "tandem/c10d/nccl/ordering/signature_exchange.h"
#include "tandem/c10d/net/failure/failure_detector.h"
#include "tandem/c10d/operation.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::nccl {

// Checks that the ranks issue matching operations. NCCL checks nothing itself:
// ranks that differ hang, or get wrong results.
//
// Each rank announces its operations in notes on the failure detector's links,
// so the comparison overlaps with NCCL's work and does not delay the launch. A
// collective goes through a SignatureExchange, and a transfer is announced to
// its one peer. An operation is pending from Announce until Compare finds that
// the peers match it. It is unconfirmed until TryToConfirm accepts it. The
// connector's thread passes notes on as they arrive, so a rank whose own
// threads are blocked holds up nobody.
//
// Withdrawal. An aborted kernel may still signal its peers' kernels, which then
// finish with invalid data. So a rank that fails withdraws its unconfirmed
// operations some time before it aborts, and its peers no longer confirm their
// side of those. A note cannot do that alone: it reaches only a neighbour, and
// the detector floods a failure before this class could forward anything, so
// the failure would overtake it. The failure itself is therefore the
// withdrawal. A rank that has heard of one confirms nothing more, which covers
// every rank that aborts, since each has first sent or forwarded a failure on
// all its links. The price is that an operation which had just finished soundly
// may fail too.
//
// Where all ranks are neighbours, that price is avoided. A failing rank sends
// every peer a note of just what it withdraws, ahead of its failure. Once such
// a note has arrived, the notes decide, and not the failure. Any other rank
// that aborts sends its own note, with the same time to spare.
//
// Closing. The detector tells only linked ranks of a close, and a collective or
// a graph's replay needs all ranks. So each rank passes on the first close that
// it hears of. One is enough: a rank closes only when all its collectives are
// agreed, so all that close have issued equally many. A barrier, on an exchange
// of its own, then tells when every rank has closed.
//
// Thread-safe. It never waits while it holds its lock, and makes no call to the
// GPU's driver.
class Agreement {
 public:
  // Takes over the notes of `detector`, which must outlive every call.
  static std::shared_ptr<Agreement> Create(net::FailureDetector& detector,
                                           int rank);

  // Returns whether every rank is a neighbour of every other.
  bool is_all_pairs() const { return is_all_pairs_; }

  // Tells the peers of `operation` and makes it pending. It must stay valid for
  // as long as it is pending. Operations are announced in the order of their
  // sequence numbers.
  void Announce(Operation& operation);

  // Compares pending operations with the peers' announcements, oldest first,
  // and stops at the first that a peer has not announced yet. Returns
  // FailedPrecondition if the ranks disagree, and DataLoss if a peer has sent a
  // damaged note. In a large group a disagreement on a collective reaches most
  // ranks as a failure instead. Never blocks.
  absl::Status Compare();

  // Confirms `operation`, whose kernel has ended, and returns true, unless it
  // was still pending at the last Compare or a peer has withdrawn it.
  bool TryToConfirm(const Operation& operation);

  bool HasUnconfirmed() const;

  // Returns how many operations the ranks have agreed on.
  uint64_t CountAgreed() const;

  // Does as Compare, and also fails if a peer has closed the group without
  // issuing its side of the oldest pending operation.
  absl::Status CompareAndCheckForClosedPeers();

  // Does FailureDetector::BlameStragglers for `operation`, or if that is null,
  // for the oldest pending one.
  absl::Status BlameStragglers(const Operation* operation);

  // Withdraws the unconfirmed operations, forgets the pending ones, and reports
  // `cause` to the peers. No later operation is announced. Only the first call
  // has an effect.
  void Fail(const absl::Status& cause);

  // Tells the peers that this rank has closed the group. Nothing may be
  // pending.
  void Close();

  // Returns Member::ClosedTooSoon for the first peer that this rank has heard
  // to have closed, or OK if there is none.
  absl::Status ExplainFirstClose() const;

  // Returns whether every rank, this one included, is known to have called
  // Close without failing. The detector's event count is notified of the notes
  // that change this.
  bool HaveAllClosed();

 private:
  // The transfers between this rank and one other.
  struct Peer {
    // What that rank has announced and this rank has not yet compared, oldest
    // first. Sends and receives pair up in the order of their issue.
    std::deque<Signature> sends;
    std::deque<Signature> receives;

    // This rank's sends to that rank and receives from it that belong to the
    // oldest pending operation and have not been compared, in their order.
    std::deque<Transfer*> own_sends;
    std::deque<Transfer*> own_receives;

    bool has_withdrawn_transfers = false;
  };

  Agreement(net::FailureDetector& detector,
            const algorithms::Topology& topology, int rank);

  void Send(int peer, const Note& note) const;

  // Handles the notes that have arrived. If that reveals an error which other
  // ranks cannot find for themselves, it reports the error to them.
  void TakeNotes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Handles one note, and returns whether `sender` may send such a one.
  bool Handle(int sender, const Note& note)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Keeps `note` of a close and sends it to the neighbours, if it is the first.
  void LearnOfClose(const Note& note) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Implements Compare.
  absl::Status CompareLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Returns the ranks that, as of the last Compare, have not announced their
  // side of a transfer of the oldest pending operation.
  std::vector<int> AwaitedPeers() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Adds the transfers of the oldest pending operation, if there is one, to
  // their peers' `own_sends` and `own_receives`. A batch is thus read once,
  // however many calls to Compare it takes.
  void QueueOwnTransfers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Compares `own` transfers with a peer's `notes` of those in the opposite
  // direction, until either runs out. It removes each pair that fits, and marks
  // the transfer done.
  absl::Status CompareTransfers(std::deque<Transfer*>& own,
                                std::deque<Signature>& notes) const;

  net::FailureDetector& detector_;
  const int rank_;
  const std::vector<int> neighbours_;
  const bool is_all_pairs_;

  mutable Mutex mutex_;
  SignatureExchange collectives_ ABSL_GUARDED_BY(mutex_);
  // By rank. It has only those from which a transfer or a withdrawal has come,
  // or for which there has been a transfer.
  std::map<int, Peer> peers_ ABSL_GUARDED_BY(mutex_);
  // Oldest first.
  std::deque<Operation*> pending_ ABSL_GUARDED_BY(mutex_);
  // The sequence number below which the ranks have agreed on all operations.
  // Sends and receives (index 0) and collectives (1) are numbered separately.
  std::array<uint64_t, 2> agreed_below_ ABSL_GUARDED_BY(mutex_) = {};
  // The last collective that every rank is known to have issued.
  std::optional<Signature> last_agreed_ ABSL_GUARDED_BY(mutex_);

  // The sequence numbers of the unconfirmed collectives, and the number of
  // other unconfirmed operations.
  std::set<uint64_t> unconfirmed_collectives_ ABSL_GUARDED_BY(mutex_);
  uint64_t unconfirmed_transfers_ ABSL_GUARDED_BY(mutex_) = 0;
  // The lowest sequence number of a collective that a peer has withdrawn in a
  // note. It is empty until such a note arrives.
  std::optional<uint64_t> first_withdrawn_ ABSL_GUARDED_BY(mutex_);
  // The first error that TakeNotes has reported.
  absl::Status reported_error_ ABSL_GUARDED_BY(mutex_);
  bool has_failed_ ABSL_GUARDED_BY(mutex_) = false;

  std::optional<Note> first_close_ ABSL_GUARDED_BY(mutex_);
  SignatureExchange close_barrier_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_ORDERING_AGREEMENT_H_
