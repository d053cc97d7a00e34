#ifndef TANDEM_C10D_SHM_CHANNEL_CHANNEL_H_
#define TANDEM_C10D_SHM_CHANNEL_CHANNEL_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "tandem/c10d/event_count.h"
#include "tandem/c10d/shm/channel/cache_line.h"
#include "tandem/c10d/signature.h"

namespace tandem::c10d::shm {

// What a rank posts in one step. Flag, signature and a tiny payload share one
// cache line, so a small collective moves one line in each direction.
struct alignas(64) Message {
  std::atomic<uint64_t>
      stamp;  // The step's number plus one, once it is posted.
  Signature signature;
  alignas(8) std::array<std::byte, 32> payload;
};
static_assert(sizeof(Message) == 64);

// One rank's end of the memory that all ranks of a group map.
//
// Every collective is a series of steps. In each, every rank posts one Message,
// and may fill one slot; no rank starts the next until it has seen all the
// posts of this one. That alone tells when a message or slot can be used again,
// so there are no acknowledgements. The memory grows linearly with the ranks.
//
// Thread-compatible. Ranks write only their own lane, but for the slot bytes
// that an algorithm assigns to them.
class Channel {
 public:
  // Steps whose slots are live at once: one being filled, one being used by the
  // peers, and one being read back.
  static constexpr uint64_t kDepth = 4;

  // The bytes that `ranks` ranks need. They start as zeros.
  static size_t MemoryBytes(int ranks);

  Channel(std::byte* memory, int rank, int ranks);

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  size_t slot_bytes() const { return slot_bytes_; }
  EventCount& event_count() const { return header_->event_count; }

  // The number of the step that this rank posts next.
  uint64_t next_step() const { return next_step_; }

  Message& message(int rank, uint64_t step) const {
    return lanes_[rank].mailboxes[step % kDepth].message;
  }
  std::byte* slot(int rank, uint64_t step) const {
    return slots_ + (rank * kDepth + step % kDepth) * slot_bytes_;
  }

  // Publishes this rank's message and slot for the next step.
  //
  // Once any rank has failed, the step stalls instead. A rank that read a
  // failed peer's memory thus never reports success.
  void Post(const Signature& signature) {
    const uint64_t step = next_step_++;
    arrived_ = 0;
    std::atomic_thread_fence(std::memory_order_acquire);
    has_posted_ = !HasFailed();
    if (!has_posted_) return;
    Message& own = message(rank_, step);
    own.signature = signature;
    // A plain store leaves with the others. An exchange would wait for them,
    // and a polling peer would take the line away in between.
    own.stamp.store(next_step_, std::memory_order_release);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    // All have read the next one, and it comes back while this rank waits.
    Claim(&message(rank_, next_step_));
    // Sleepers can move only when the step is complete, so the last to post
    // rings.
    if (event_count().HasWaiter() && AllPosted()) event_count().NotifyAll();
  }

  // Whether `rank` has posted the step that this rank posted last.
  bool HasPosted(int rank) const {
    // Its own line may have gone to the peer that read it.
    if (rank == rank_) return has_posted_;
    return message(rank, next_step_ - 1).stamp.load() == next_step_;
  }

  bool AllPosted() {
    while (arrived_ < ranks_ && HasPosted(arrived_)) ++arrived_;
    return arrived_ == ranks_;
  }

  // Requires AllPosted. Checks that the ranks agree in that step.
  absl::Status CheckSignatures(const Signature& own) const {
    bool same = own.is_shared();
    for (int rank = 0; rank < ranks_; ++rank) {
      same &= rank == rank_ || message(rank, next_step_ - 1).signature == own;
    }
    return same ? absl::OkStatus() : CompareSignatures();
  }

  // What a rank posted last, as far as that cannot be overwritten meanwhile.
  std::optional<Signature> LastSeen(int rank) const {
    const uint64_t steps =
        next_step_ == 0 || HasPosted(rank) ? next_step_ : next_step_ - 1;
    return steps == 0 ? std::nullopt
                      : std::optional(message(rank, steps - 1).signature);
  }

  bool HasFailed() const {
    return header_->failed_rank_plus_one.load(std::memory_order_relaxed) != 0;
  }

  // Makes `cause` the group's failure, unless it has one.
  void ReportFailure(const absl::Status& cause);
  absl::Status failure() const;

  void MarkClosed();
  bool HasClosed(int rank) const { return lanes_[rank].closed.load(); }

 private:
  // Cores fetch cache lines in pairs, so independent words lie this far apart.
  static constexpr size_t kSpacing = 128;

  struct alignas(kSpacing) Header {
    // Written only when a rank sleeps or fails, so it stays in every cache.
    EventCount event_count;
    std::atomic<int> failed_rank_plus_one;
  };

  struct alignas(kSpacing) Mailbox {
    Message message;
  };

  struct Lane {
    std::array<Mailbox, kDepth> mailboxes;
    std::atomic<bool> closed;
    std::array<char, 1016> failure_text;  // An encoded Status.
  };

  static size_t SlotsOffset(int ranks);
  absl::Status CompareSignatures() const;

  const int rank_;
  const int ranks_;
  const size_t slot_bytes_;
  Header* const header_;
  Lane* const lanes_;
  std::byte* const slots_;
  uint64_t next_step_ = 0;
  bool has_posted_ = true;  // The last step.
  int arrived_ = 0;         // Ranks below this have posted the last step.
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_CHANNEL_CHANNEL_H_
