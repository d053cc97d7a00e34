#ifndef TANDEM_C10D_SHM_CHANNEL_CHANNEL_H_
#define TANDEM_C10D_SHM_CHANNEL_CHANNEL_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/event_count.h"
#include "tandem/c10d/shm/channel/cache_line.h"
#include "tandem/c10d/shm/channel/step_barrier.h"
#include "tandem/c10d/signature.h"

namespace tandem::c10d::shm {

// One rank's view of the shared memory through which a group runs its
// collectives. DirectCollective and ChunkedAllReduce are the algorithms built
// on it.
//
// Steps. A collective is a series of steps, which are numbered from 0 over the
// life of the group. In each step, every rank:
//
//   1. optionally writes data to buffers and to its message's payload;
//   2. calls Post, which publishes those;
//   3. polls AllPosted, after which it may use what its peers have written.
//
// No rank posts step s + 1 before it has seen all posts of step s, so ranks are
// never more than one step apart.
//
// Layout. All zeros is the initial state, and the size grows linearly with the
// number of ranks.
//
//   Header              the event count, and which rank failed first
//   RankState[ranks]    a closed flag and an error text
//   the StepBarrier     the messages
//   (padding up to a page boundary)
//   slots[ranks][kPipelineDepth]
//
// A slot has its rank's fan-out buffer, and then a pair buffer for each rank.
//
// Reuse. Step s uses message and slot number s % kPipelineDepth. An algorithm
// must finish with all messages and buffers of step s - 2 before it posts step
// s. A rank that has seen all posts of step s may therefore fill buffers for
// steps s + 1 and s + 2, and no acknowledgements are needed.
//
// Thread-compatible. Each rank has its own Channel over the same memory.
class Channel {
 public:
  // The size of a fan-out buffer, and the most that a pair buffer has. Smaller
  // pieces make a large collective slower, since each step has a fixed cost.
  static constexpr size_t kMaxBufferBytes = size_t{128} << 10;

  // Returns the size of the shared memory for a group of `ranks` ranks.
  static size_t MemoryBytes(int ranks);

  // Returns the size of the pieces in which `bytes` should pass through buffers
  // of `buffer_bytes`. It is a power of two. A reader cannot start until a
  // whole piece is written, so there are at least eight, unless they would be
  // too short to repay a step.
  static size_t PieceBytes(size_t bytes, size_t buffer_bytes) {
    constexpr size_t kMinPieceBytes = size_t{32} << 10;
    return std::min(std::bit_floor(std::max(bytes / 8, kMinPieceBytes)),
                    buffer_bytes);
  }

  // `memory` has MemoryBytes(ranks) bytes that start as zeros, and must outlive
  // the channel.
  Channel(std::byte* memory, int rank, int ranks);

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  // Returns the size of a pair buffer, which is a power of two.
  size_t pair_buffer_bytes() const { return pair_buffer_bytes_; }

  // Returns the memory of this rank's slots.
  Bytes own_slots() const {
    return {fan_out_buffer(rank_, 0), kPipelineDepth * slot_bytes_};
  }

  // Returns the event count on which the group's ranks sleep. It is notified
  // when a step completes, a ring buffer moves, or a rank fails or closes.
  EventCount& event_count() const { return header_->event_count; }

  // Returns the number of the step that this rank posts next.
  uint64_t next_step() const { return next_step_; }

  // Returns the message of `rank` for `step`.
  StepMessage& message(int rank, uint64_t step) const {
    return barrier_.message(rank, step);
  }

  // Returns the buffer, of kMaxBufferBytes, in which `rank` puts data for any
  // number of peers in `step`.
  std::byte* fan_out_buffer(int rank, uint64_t step) const {
    return slots_ +
           (rank * kPipelineDepth + step % kPipelineDepth) * slot_bytes_;
  }

  // Returns the buffer in the slot of `owner` that only it and `peer` use in
  // `step`.
  std::byte* pair_buffer(int owner, int peer, uint64_t step) const {
    return fan_out_buffer(owner, step) + kMaxBufferBytes +
           peer * pair_buffer_bytes_;
  }

  // Publishes this rank's message and buffers for next_step(), and advances to
  // the following step. Requires that all ranks have posted the previous step.
  //
  // Once any rank has failed, nothing is published and the step never
  // completes. A failed rank's tensor may already hold other data, so a rank
  // that read it in place must not report success. Every algorithm that reads a
  // peer's tensor posts afterwards, and so stalls here.
  void Post(const Signature& signature, SendPlan plan = {}) {
    const uint64_t step = next_step_++;
    has_posted_ = !HasFailedSinceReading();
    if (!has_posted_) return;
    barrier_.Arrive(step, signature, plan);
    // This fence keeps the post ahead of the loads below. A peer that is going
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
    if (rank == rank_) return has_posted_;
    return StepBarrier::IsPosted(message(rank, next_step_ - 1), next_step_ - 1);
  }

  // Returns whether every rank has posted the current step. The peers' writes
  // before their posts are then visible to this rank.
  bool AllPosted() {
    return has_posted_ && barrier_.AllArrived(next_step_ - 1);
  }

  // Returns the merged plan that the ranks posted in the current step, or
  // FailedPrecondition unless all posted the same collective. `signature` and
  // `plan` are what this rank posted. Requires AllPosted().
  absl::StatusOr<SendPlan> Agree(const Signature& signature,
                                 SendPlan plan) const {
    const std::optional<SendPlan> merged =
        barrier_.MergedPlan(next_step_ - 1, signature, plan);
    if (merged && signature.is_shared()) return *merged;
    return AgreeWithEachRank();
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

  // HasFailed for a rank that has just read a peer's tensor in place. If that
  // read saw data written after a failure, this returns true.
  bool HasFailedSinceReading() const {
    // The fence keeps the reads ahead of the check, as in a seqlock.
    std::atomic_thread_fence(std::memory_order_acquire);
    return HasFailed();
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
  // State of the whole group. It is written only when a rank sleeps, is woken
  // or fails, so it normally stays in every core's cache.
  struct alignas(kCacheLinePair) Header {
    EventCount event_count;
    // The first rank to report a failure, plus one; zero if none has.
    std::atomic<int> failed_rank_plus_one;
  };

  // The state that one rank writes at most once, and its peers read.
  struct alignas(kCacheLinePair) RankState {
    std::atomic<bool> closed;
    // The rank's failure, from EncodeStatus. It ends at a NUL, or with the
    // array.
    std::array<char, 1016> failure_text;
  };

  // These return the offsets in the shared memory of the barrier and of the
  // first slot.
  static size_t BarrierOffset(int ranks);
  static size_t SlotsOffset(int ranks);

  // The slow path of Agree, for signatures that are not simply equal. It reads
  // every rank's message, and runs CheckAgreement.
  absl::StatusOr<SendPlan> AgreeWithEachRank() const;

  const int rank_;
  const int ranks_;
  const size_t pair_buffer_bytes_;
  const size_t slot_bytes_;
  Header* const header_;
  // Indexed by rank.
  RankState* const rank_states_;
  StepBarrier barrier_;
  std::byte* const slots_;
  uint64_t next_step_ = 0;
  // Whether the latest Post published its step; false after a failure.
  bool has_posted_ = true;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_CHANNEL_CHANNEL_H_
