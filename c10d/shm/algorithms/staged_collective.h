#ifndef TANDEM_C10D_SHM_ALGORITHMS_STAGED_COLLECTIVE_H_
#define TANDEM_C10D_SHM_ALGORITHMS_STAGED_COLLECTIVE_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/shm/channel/channel.h"

namespace tandem::c10d::shm {

// Runs a reduce, allgather, gather, scatter, reduce-scatter or all-to-all by
// copying its data through the slots of a Channel. One algorithm serves them
// all, since Operation::To and From say which bytes go where.
//
// The bytes for each receiver are cut into pieces, and step k, counted from the
// operation's first, carries piece k. If all receivers get the same bytes, the
// sender's slot holds one piece for all of them. Otherwise it holds one piece
// for each receiver, in rank order. A rank's bytes for itself bypass the slots.
//
// Step 0 also carries the signatures, and the number of steps that each rank
// needs for what it sends. All ranks run the greatest of those numbers, and at
// least step 0. Once all ranks have posted step k, a rank:
//
//   1. posts step k + 1, whose pieces it has already written;
//   2. copies or reduces its peers' pieces of step k into its output;
//   3. writes its own pieces for step k + 2.
//
// Posting first lets the peers continue while this rank copies. Peers never
// access this rank's tensors, so a failure needs no clean-up.
//
// Thread-compatible. It makes no heap allocation after its construction.
class StagedCollective {
 public:
  explicit StagedCollective(Channel& channel)
      : channel_(channel),
        operands_(channel.ranks()),
        results_(channel.ranks()) {}

  // Starts `operation`, which must stay valid until it is done or has failed.
  // The channel's previous collective must be done.
  void Begin(const Operation& operation);

  // Runs the operation's next step, or returns kStalled if a peer has not yet
  // posted the current one. Never blocks. Fails if the ranks disagree.
  absl::StatusOr<Progress> Advance();

 private:
  // Posts step 0 with the number of steps that this rank needs, and writes its
  // pieces for steps 0 and 1.
  void PostFirstStep();

  // Checks that the ranks agree, and raises total_steps_ to the most that any
  // rank needs.
  absl::Status ReadFirstStep();

  // Copies the pieces that this rank sends in `step` to its slot.
  void WritePieces(uint64_t step) const;

  // Copies the pieces that this rank receives in `step` to its output, or
  // reduces them if the collective is a reduction.
  void ReadPieces(uint64_t step);

  // Reduces the pieces that this rank receives in `step` into its output, in
  // rank order.
  void ReducePieces(uint64_t step);

  // Returns the address of the piece that `peer` sends this rank in `step`: in
  // the peer's slot, or in the input if `peer` is this rank.
  std::byte* PieceFrom(int peer, uint64_t step) const;

  // Returns the part of `bytes` that travels in `step`. It is empty for a step
  // past the end.
  Bytes Piece(Bytes bytes, uint64_t step) const;

  // Returns where, in the slot of `sender` for `step`, the piece for `receiver`
  // lies.
  std::byte* AddressInSlot(int sender, int receiver, uint64_t step) const;

  Channel& channel_;
  // Scratch space for the inputs and outputs of kernels::Reduce, by rank.
  std::vector<const void*> operands_;
  std::vector<void*> results_;

  // The operation in progress.
  const Operation* operation_ = nullptr;
  // Whether each receiver gets different bytes, so that a slot is divided among
  // the receivers.
  bool has_piece_per_receiver_ = false;
  // A power of two, so that no element is split between pieces.
  size_t piece_bytes_ = 0;
  // The channel's number for the operation's step 0.
  uint64_t first_step_ = 0;
  // The steps that this rank needs; after ReadFirstStep, the most that any rank
  // needs.
  uint64_t total_steps_ = 0;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_ALGORITHMS_STAGED_COLLECTIVE_H_
