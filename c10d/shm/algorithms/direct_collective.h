#ifndef TANDEM_C10D_SHM_ALGORITHMS_DIRECT_COLLECTIVE_H_
#define TANDEM_C10D_SHM_ALGORITHMS_DIRECT_COLLECTIVE_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/shm/channel/channel.h"
#include "tandem/c10d/shm/channel/pools.h"

namespace tandem::c10d::shm {

// Runs a collective in which each rank copies or reduces its output directly
// from what the senders expose. One algorithm serves every kind, since
// Operation::To and From say which bytes go where. The bytes that one rank
// sends another are a part. Only an allreduce may have a better algorithm: see
// ChunkedAllReduce::Suits.
//
// A sender exposes its parts in one of two ways, and ranks may differ in this:
//
//   staged  It cuts each part into pieces, and copies piece k to a buffer of
//           the Channel for step k, counted from the operation's first.
//   pooled  Its input is large and lies in its pool, where the receivers read
//           it in place. Step 0 carries each part's offset in place of a piece.
//
// Step 0 also carries the signature and the SendPlan, and no rank uses any data
// before all have agreed. If any rank is staged, then once all ranks have
// posted step k, a rank:
//
//   1. posts step k + 1, whose pieces it has already written;
//   2. copies or reduces piece k of each part that it receives;
//   3. writes its own pieces for step k + 2.
//
// Posting first lets the peers continue while this rank copies. If no rank is
// staged, each reads all its pieces at its own pace, with no steps in between.
// If any rank is pooled, a last step tells it that its peers have finished.
//
// Failure. Peers never write to this rank's tensors, so a failure needs no
// clean-up. A peer that reads a pooled input too late cannot post the last
// step, and so never succeeds: see Channel::Post.
//
// Thread-compatible. It makes no heap allocation after its construction,
// except to map more of a pool.
class DirectCollective {
 public:
  DirectCollective(Channel& channel, Pools& pools);

  // Starts `operation`, which must stay valid until it is done or has failed.
  // The channel's previous collective must be done.
  void Begin(const Operation& operation) {
    operation_ = &operation;
    phase_ = Phase::kUnposted;
  }

  // Does the operation's next piece of work, or returns kStalled if a peer has
  // not yet posted the current step. Never blocks. Fails if the ranks disagree.
  absl::StatusOr<Progress> Advance();

 private:
  enum class Phase { kUnposted, kAgreeing, kReading, kAwaitingReaders };

  static constexpr uint64_t kStaged = UINT64_MAX;

  // A part that this rank sends or receives.
  struct Part {
    int peer;
    Bytes bytes;  // In this rank's input or output; not empty.
    // For a part that is received in place, its offset in the sender's pool.
    // Otherwise kStaged.
    uint64_t pool_offset = kStaged;
  };

  static void AddPart(std::vector<Part>& parts, int peer, Bytes bytes);

  // Fills `sends_`, `receives_` and `own_input_` from the operation.
  void ListParts();

  // Chooses how to expose the input, and posts step 0.
  void PostFirstStep();

  // Checks that the ranks agree, and finds and maps the pooled parts.
  absl::Status ReadFirstStep();

  // Copies piece `index` of each part that this rank sends to its buffer.
  void WritePieces(uint64_t index) const;

  // CopyPieces copies piece `index` of each part that this rank receives to its
  // output. ReducePieces reduces them into it, in rank order.
  void CopyPieces(uint64_t index) const;
  void ReducePieces(uint64_t index);

  // Returns the size of the pieces of a part of `part_bytes`. It is a power of
  // two, so that no element is split between pieces.
  size_t PieceBytes(size_t part_bytes) const;

  // Returns how many pieces a part of `part_bytes` has.
  uint64_t PieceCount(size_t part_bytes) const;

  // Returns piece `index` of `part`. It is empty if the part has no such piece.
  Bytes Piece(Bytes part, uint64_t index) const;

  // Returns the address from which this rank reads `piece`, which is piece
  // `index` of a part that it receives.
  std::byte* SourceOf(const Part& part, Bytes piece, uint64_t index) const;

  // Returns where `sender` stages piece `index` of a part of `part_bytes` for
  // `receiver`.
  std::byte* StagingAddress(int sender, int receiver, size_t part_bytes,
                            uint64_t index) const;

  // Returns whether this rank is the only one that reads `part` from a buffer,
  // and so may overwrite it there.
  bool IsSoleReaderOf(const Part& part) const;

  Channel& channel_;
  Pools& pools_;
  const int rank_;
  const int ranks_;
  // Scratch space for the inputs and outputs of kernels::Reduce.
  std::vector<const void*> operands_;
  std::vector<void*> results_;

  // The operation in progress.
  const Operation* operation_ = nullptr;
  Phase phase_ = Phase::kUnposted;
  // The channel's number for the operation's step 0.
  uint64_t first_step_ = 0;
  // Whether each receiver gets different bytes from a sender.
  bool has_part_per_receiver_ = false;
  // Whether no two peers read the same bytes.
  bool has_one_reader_per_part_ = false;
  // What this rank sends its peers. If they all get the same bytes, there is
  // one entry for them all.
  std::vector<Part> sends_;
  // What this rank receives, its own part included, in rank order.
  std::vector<Part> receives_;
  // The part of the input that this rank sends to itself.
  Bytes own_input_;
  // This rank's plan, and that of all ranks together.
  SendPlan plan_;
  SendPlan merged_plan_;
  // The piece that this rank reads next.
  uint64_t next_piece_ = 0;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_ALGORITHMS_DIRECT_COLLECTIVE_H_
