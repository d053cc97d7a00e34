#ifndef TANDEM_C10D_NCCL_ORDERING_NOTE_H_
#define TANDEM_C10D_NCCL_ORDERING_NOTE_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "tandem/c10d/signature.h"

namespace tandem::c10d::nccl {

// A message from one rank's Agreement to another's. Fields that its topic does
// not use are zero. The struct has no padding, so its bytes are sent as they
// are.
struct Note {
  enum class Topic : uint8_t {
    // Sums up one collective on all the ranks that the sender stands for at
    // `level`, in `signature`, `digest_sum` and `has_mismatch`.
    kSummary,
    // Does the same for the whole group, from a proxy to its spare.
    kResult,
    // Gives the `signature` of `rank`, after a mismatch.
    kSignature,

    // Announces a send or receive. The signature has its kind, its element type
    // and, as `count`, its size in bytes.
    kTransfer,
    // Withdraws the collectives from the signature's `sequence` on and, if its
    // `count` is not zero, the transfers.
    kWithdrawal,
    // Says that `rank` has closed the group. The signature's `sequence` is that
    // of the first collective which it did not issue.
    kFirstClose,
  };

  // Returns the note in `bytes`, or nullopt if they are damaged. The receiver
  // must still check that `rank` and `level` exist in its group.
  static std::optional<Note> Parse(std::string_view bytes);

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(this), sizeof(*this)};
  }

  Signature signature;
  // The sum of the digests of an uneven all-to-all: see Signature::count.
  uint64_t digest_sum = 0;
  int32_t rank = 0;
  Topic topic = Topic::kSummary;
  uint8_t level = 0;
  uint8_t has_mismatch = 0;  // 1 if some ranks' signatures differ.
  uint8_t is_for_close = 0;  // 1 if it belongs to the barrier of closing ranks.
};
static_assert(std::has_unique_object_representations_v<Note>);

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_ORDERING_NOTE_H_
