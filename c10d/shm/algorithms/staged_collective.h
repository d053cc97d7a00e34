#ifndef TANDEM_C10D_SHM_ALGORITHMS_STAGED_COLLECTIVE_H_
#define TANDEM_C10D_SHM_ALGORITHMS_STAGED_COLLECTIVE_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/shm/channel/channel.h"

namespace tandem::c10d::shm {

// Runs any collective as Operation::To and From describe it, through the slots
// of a Channel. Step k carries piece k of all that its rank sends: one piece
// for all readers if they get the same bytes, and otherwise one for each.
//
// Thread-compatible. It makes no heap allocation after its construction.
class StagedCollective {
 public:
  explicit StagedCollective(Channel& channel)
      : channel_(channel),
        operands_(channel.ranks()),
        results_(channel.ranks()) {}

  void Begin(const Operation& operation);
  absl::StatusOr<Progress> Advance();

 private:
  void PostFirstStep();
  absl::Status ReadFirstStep();
  void Fill(uint64_t step) const;
  void Drain(uint64_t step);
  void DrainByReducing(uint64_t step);
  std::byte* Source(int peer, uint64_t step) const;
  Bytes Piece(Bytes bytes, uint64_t step) const;
  std::byte* Place(int sender, int receiver, uint64_t step) const;

  Channel& channel_;
  // Scratch, one for each rank.
  std::vector<const void*> operands_;
  std::vector<void*> results_;

  const Operation* operation_ = nullptr;
  bool divided_ = false;  // Whether each reader gets bytes of its own.
  size_t piece_bytes_ = 0;
  uint64_t first_step_ = 0;
  uint64_t steps_ = 0;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_ALGORITHMS_STAGED_COLLECTIVE_H_
