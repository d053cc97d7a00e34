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

// What one rank posts in one step of a collective. The ready flag, the
// signature and a tiny payload share one cache line, so a small collective
// moves only one line in each direction.
struct alignas(64) StepMessage {
  // The ready flag: the number of the step plus one, so that zeroed memory
  // holds no posted step. Storing it publishes the other fields and the rank's
  // slot.
  std::atomic<uint64_t> step_plus_one;
  // The collective that the rank is running.
  Signature signature;
  // Free for the algorithm to use, for a tiny tensor or for its own metadata.
  alignas(8) std::array<std::byte, 32> payload;
};
static_assert(sizeof(StepMessage) == 64);

// One rank's view of the shared memory through which a group runs its
// collectives. Collectives and StagedCollective are the algorithms built on it.
//
// Steps. A collective is a series of steps, which are numbered from 0 over the
// life of the group. In each step, every rank:
//
//   1. optionally writes data to its slot and its message's payload;
//   2. calls Post, which publishes the message and the slot;
//   3. polls AllPosted, after which it may use every peer's message and slot.
//
// No rank posts step s + 1 before it has seen all posts of step s, so ranks are
// never more than one step apart.
//
// Layout. All zeros is the initial state, and the size grows linearly with the
// number of ranks.
//
//   Header              the event count, and which rank failed first
//   RankState[ranks]    kPipelineDepth messages, a closed flag, an error text
//   (padding up to a page boundary)
//   slots[ranks][kPipelineDepth]    data buffers of slot_bytes() each
//
// Reuse. Step s uses message and slot number s % kPipelineDepth. An algorithm
// must finish with its peers' messages and slots of step s - 2 before it posts
// step s. A rank that has seen all posts of step s may therefore fill its slots
// for steps s + 1 and s + 2, and no acknowledgements are needed.
//
// Ownership. A rank writes only the header, its own RankState and its own
// slots, and those bytes of a peer's slot that the algorithm assigns to it.
//
// Thread-compatible. Each rank has its own Channel over the same memory.
class Channel {
 public:
  // How many messages and slots each rank cycles through. While a rank fills
  // its slot for step s + 2, its slots for steps s - 1, s and s + 1 may still
  // be in use.
  static constexpr uint64_t kPipelineDepth = 4;

  // Returns the size of the shared memory for a group of `ranks` ranks.
  static size_t MemoryBytes(int ranks);

  // `memory` has MemoryBytes(ranks) bytes that start as zeros, and must outlive
  // the channel.
  Channel(std::byte* memory, int rank, int ranks);

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  size_t slot_bytes() const { return slot_bytes_; }

  // Returns the event count on which the group's ranks sleep. It is notified
  // when a step completes, a ring buffer moves, or a rank fails or closes.
  EventCount& event_count() const { return header_->event_count; }

  // Returns the number of the step that this rank posts next.
  uint64_t next_step() const { return next_step_; }

  // Returns the message of `rank` for `step`.
  StepMessage& message(int rank, uint64_t step) const {
    return rank_states_[rank].messages[step % kPipelineDepth].message;
  }

  // Returns the data buffer of `rank` for `step`, which has slot_bytes() bytes.
  std::byte* slot(int rank, uint64_t step) const {
    return slots_ +
           (rank * kPipelineDepth + step % kPipelineDepth) * slot_bytes_;
  }

  // Publishes this rank's message and slot for next_step(), and advances to the
  // following step. Requires that all ranks have posted the previous step.
  //
  // Once any rank has failed, nothing is published and the step never
  // completes. A failed rank's tensor may already hold other data, so a rank
  // that read it in place must not report success. Every algorithm that reads a
  // peer's tensor posts afterwards, and so stalls here.
  void Post(const Signature& signature) {
    const uint64_t step = next_step_++;
    next_rank_to_poll_ = 0;
    // This fence keeps earlier reads of peers' memory ahead of the failure
    // check, as in a seqlock. If they saw data written after a failure, the
    // check sees that failure.
    std::atomic_thread_fence(std::memory_order_acquire);
    has_posted_ = !HasFailed();
    if (!has_posted_) return;
    StepMessage& own = message(rank_, step);
    own.signature = signature;
    // Use a release store and a fence, not a sequentially consistent store,
    // which is an atomic exchange on x86. A plain store reaches the cache along
    // with the stores above. An exchange would wait for them, and a polling
    // peer would take the cache line away in between.
    own.step_plus_one.store(next_step_, std::memory_order_release);
    // This fence keeps the store ahead of the loads below. A peer that is going
    // to sleep thus either sees the post or is seen as a waiter, and of two
    // ranks that post last at the same time, at least one sees the other.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    // All peers have finished reading the message that this rank posts next, so
    // fetch its cache line back while this rank waits.
    PrefetchForWrite(&message(rank_, next_step_));
    // A sleeping rank can continue only when the step is complete, so only the
    // last rank to post notifies.
    if (event_count().HasWaiter() && AllPosted()) event_count().NotifyAll();
  }

  // Returns whether `rank` has posted the current step, which is the step of
  // this rank's latest call to Post. True before the first step.
  bool HasPosted(int rank) const {
    // Avoid reading this rank's own message: its cache line may have moved to
    // the peer that read it.
    if (rank == rank_) return has_posted_;
    return message(rank, next_step_ - 1).step_plus_one.load() == next_step_;
  }

  // Returns whether every rank has posted the current step. The peers' writes
  // before their posts are then visible to this rank.
  bool AllPosted() {
    while (next_rank_to_poll_ < ranks_ && HasPosted(next_rank_to_poll_)) {
      ++next_rank_to_poll_;
    }
    return next_rank_to_poll_ == ranks_;
  }

  // Returns FailedPrecondition unless all ranks posted the same collective in
  // the current step. `own` is this rank's signature. Requires AllPosted().
  absl::Status CheckSignatures(const Signature& own) const {
    bool same = own.is_shared();
    for (int rank = 0; rank < ranks_; ++rank) {
      same &= rank == rank_ || message(rank, next_step_ - 1).signature == own;
    }
    return same ? absl::OkStatus() : CheckAllSignatures();
  }

  // Returns the signature that `rank` posted in the current step or, if it has
  // not posted that yet, in the step before; nullopt if there is none. A later
  // message is not read, since the peer may be writing it.
  std::optional<Signature> LastSeen(int rank) const {
    const uint64_t steps =
        next_step_ == 0 || HasPosted(rank) ? next_step_ : next_step_ - 1;
    return steps == 0 ? std::nullopt
                      : std::optional(message(rank, steps - 1).signature);
  }

  // Returns whether any rank has called ReportFailure. The load is relaxed; use
  // failure() to read the cause.
  bool HasFailed() const {
    return header_->failed_rank_plus_one.load(std::memory_order_relaxed) != 0;
  }

  // Makes `cause` the group's failure, unless another rank has reported one
  // first, and wakes all sleeping ranks.
  void ReportFailure(const absl::Status& cause);

  // Returns the first failure that any rank reported, or OK if there is none.
  absl::Status failure() const;

  // Tells the peers that this rank has closed the group, and wakes them.
  void MarkClosed();
  bool HasClosed(int rank) const { return rank_states_[rank].closed.load(); }

 private:
  // Cores fetch cache lines in adjacent pairs, so data that different cores
  // write must lie this many bytes apart to avoid false sharing.
  static constexpr size_t kCacheLinePair = 128;

  // State of the whole group. It is written only when a rank sleeps, is woken
  // or fails, so it normally stays in every core's cache.
  struct alignas(kCacheLinePair) Header {
    EventCount event_count;
    // The first rank to report a failure, plus one; zero if none has.
    std::atomic<int> failed_rank_plus_one;
  };

  // A message with a pair of cache lines to itself.
  struct alignas(kCacheLinePair) PaddedMessage {
    StepMessage message;
  };

  // The state that one rank writes and its peers read.
  struct RankState {
    std::array<PaddedMessage, kPipelineDepth> messages;
    std::atomic<bool> closed;
    // The rank's failure, from EncodeStatus. It ends at a NUL, or with the
    // array.
    std::array<char, 1016> failure_text;
  };

  // Returns the offset of the first slot in the shared memory.
  static size_t SlotsOffset(int ranks);

  // Runs CheckAgreement on the current step's signatures. This is the slow path
  // of CheckSignatures, for signatures that are not simply equal.
  absl::Status CheckAllSignatures() const;

  const int rank_;
  const int ranks_;
  const size_t slot_bytes_;
  Header* const header_;
  // Indexed by rank.
  RankState* const rank_states_;
  std::byte* const slots_;
  uint64_t next_step_ = 0;
  // Whether the latest Post published its step; false after a failure.
  bool has_posted_ = true;
  // All ranks below this one are known to have posted the current step.
  int next_rank_to_poll_ = 0;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_CHANNEL_CHANNEL_H_
