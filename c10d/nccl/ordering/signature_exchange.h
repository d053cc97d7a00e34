#ifndef TANDEM_C10D_NCCL_ORDERING_SIGNATURE_EXCHANGE_H_
#define TANDEM_C10D_NCCL_ORDERING_SIGNATURE_EXCHANGE_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "tandem/c10d/algorithms/topology.h"
#include "tandem/c10d/nccl/ordering/note.h"
#include "tandem/c10d/signature.h"

namespace tandem::c10d::nccl {

// One rank's part in comparing the signatures of a group's collectives, with
// about log N notes for each. It has no socket, thread or clock.
//
// A collective passes through the levels of a Topology, as the headers of
// net::Executor do. At each level the rank sends its team a summary of the
// ranks below it, and merges theirs into it. The summary at the top covers all
// ranks, and a spare gets that from its proxy. Any number of collectives may be
// under way, and none waits for an earlier one to conclude. Notes between two
// ranks arrive in order, so those at the front of a level's queues belong to
// the same collective.
//
// The exchange stops at the first collective on which the ranks disagree. With
// one level, each rank then has every signature. Otherwise the signatures
// travel up the tree to rank 0, whose caller must tell the other ranks.
//
// Thread-compatible.
class SignatureExchange {
 public:
  // Sends `note` to the neighbour `peer`, after all that was sent to it before.
  // It must not call back into the exchange.
  using Sender = std::function<void(int peer, const Note& note)>;

  SignatureExchange(const algorithms::Topology& topology, int rank,
                    Sender send);

  // Starts to compare this rank's next collective.
  void Begin(const Signature& signature);

  // Handles a note from the exchange of the rank `sender`. Returns false if
  // that rank cannot have sent it.
  bool Receive(int sender, const Note& note);

  // Returns how many collectives all ranks are known to agree on. This rank has
  // sent all its notes for those.
  uint64_t agreed() const { return agreed_; }

  // Returns the error of CheckAgreement for the collective after those, if the
  // ranks disagree on it and this rank has all their signatures.
  const absl::Status& disagreement() const { return disagreement_; }

 private:
  struct Level {
    algorithms::Topology::Team team;
    // Indexed as the team's members, this rank included: the summaries that
    // have not been merged, oldest first.
    std::vector<std::deque<Note>> summaries;
  };

  // Returns whether this rank is a spare at its last level.
  bool is_spare() const;

  // Sends `summary` to the team at `level`, and queues it there.
  void Enter(int level, Note summary);

  // Takes every collective as far as the notes that have arrived allow.
  void Advance();

  // Removes the oldest summary of each member of `level`, and merges them.
  Note MergeOldest(Level& level);

  // Ends the oldest collective, given the summary of all ranks.
  void Conclude(Note result);

  // Sends the signature of `rank` towards rank 0, or keeps it if this is the
  // rank that gathers.
  void Gather(int rank, const Signature& signature);

  const int ranks_;
  const int rank_;
  const Sender send_;
  std::vector<Level> levels_;
  // The next rank on the way to rank 0. It is empty if this rank gathers.
  std::optional<int> parent_;

  // This rank's collectives that have not concluded, oldest first.
  std::deque<Signature> begun_;
  uint64_t agreed_ = 0;
  bool has_stopped_ = false;
  std::map<int, Signature> gathered_;  // By rank.
  absl::Status disagreement_;
};

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_ORDERING_SIGNATURE_EXCHANGE_H_
