// Credit-based flow control, which bounds what one worker holds for another.

#ifndef TANDEM_C10D_RPC_AGENT_FLOW_CONTROL_H_
#define TANDEM_C10D_RPC_AGENT_FLOW_CONTROL_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <stop_token>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "tandem/c10d/rpc/message.h"
#include "tandem/c10d/rpc/wire/frame.h"
#include "tandem/core/deadline.h"
#include "tandem/core/promise.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::rpc::internal {

// Sets the nesting depth of the calls that this thread makes while the scope
// lasts. The depth is 0 outside any scope. A handler's is one more than its
// request's, and a callback's is that of its call. None exceeds kMaxDepth.
class [[nodiscard]] DepthScope {
 public:
  explicit DepthScope(int depth)
      : outer_(std::exchange(
            current_, static_cast<uint16_t>(std::min<int>(depth, kMaxDepth)))) {
  }
  DepthScope(const DepthScope&) = delete;
  DepthScope& operator=(const DepthScope&) = delete;
  ~DepthScope() { current_ = outer_; }

  static uint16_t Current() { return current_; }

 private:
  static inline thread_local uint16_t current_ = 0;

  const uint16_t outer_;
};

// One worker's accounts of the credit that its messages use, and of the credit
// that it owes for the messages of its peers.
//
// A worker has several windows of `limit` bytes towards each worker, itself
// included. A message takes credit from one of them, and its frame says how
// much. The receiver gives the credit back in kCredit frames. It collects a
// sixteenth of the limit for each, so small calls cost almost no extra frames.
//
//   message   window         its credit is freed when   while the window is
//   full request   its depth      the request is finished    the caller waits
//   reply     kReplyWindow   the reply has been read    the peer's requests are
//                                                       not started
//
// Urgent requests and all other frames need no credit. Links are always read,
// so no frame waits for a handler, and a hang-up is seen at once.
//
// Nested calls cannot deadlock, since a handler that holds credit of one depth
// needs only that of the next. Requests of kMaxDepth have no next window, so
// their credit is freed as soon as their handlers start.
//
// Thread-safe.
class FlowControl {
 public:
  // `size` is the number of workers, which must all give the same `limit`.
  FlowControl(int size, size_t limit) : limit_(limit), peers_(size) {}

  // Returns the credit that `message` needs in `window`: its size plus an
  // overhead, but so little that the window holds at least 16 messages.
  Credit CreditFor(const Message& message, uint16_t window) const;

  // Takes `credit` for a request to rank `to`. While the window is full, waits
  // behind earlier callers as for a Future, and fails at `deadline` or on a
  // stop request.
  absl::Status Acquire(int to, Credit credit, Deadline deadline,
                       const std::stop_token& stop);

  // Takes `credit` for a reply to rank `to`, even if the window is full.
  void Charge(int to, Credit credit);

  // Returns whether the unread replies to rank `to` fill their window.
  bool IsReplyWindowFull(int to) const;

  // Handles kCredit from rank `from`, and wakes the callers that now fit.
  // Returns whether at least half of the window is free.
  bool Refund(int from, uint16_t window, uint64_t bytes);

  // Adds `credit` to what this worker owes rank `from`. Returns the bytes that
  // a kCredit must give back now, or 0 if they are too few to be worth one.
  uint64_t Free(int from, Credit credit);

  // Lifts the limits towards a worker that is lost. Its waiting callers wake,
  // and are to find out about the loss themselves.
  void Close(int peer);

 private:
  // A caller that is waiting in Acquire.
  struct Waiter {
    uint32_t bytes;
    Promise<> outcome;  // Has no callbacks, so it may be set under `mutex_`.
  };

  // The accounts of one window, for both directions of a link.
  struct Window {
    uint64_t used = 0;  // By this worker's messages.
    uint64_t owed = 0;  // Freed by this worker, and not yet given back.
    // By order of arrival. Empty unless the window is full.
    std::map<uint64_t, Waiter> waiters;
  };

  struct Peer {
    bool is_closed = false;
    std::array<Window, kReplyWindow + 1> windows;
  };

  bool IsFull(int peer, uint16_t window) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Gives credit to the oldest waiters until the window is full.
  void AdmitWaiters(int peer, uint16_t window)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Returns the most that one message is charged, which is also the least that
  // a kCredit gives back.
  uint64_t max_charge() const {
    return std::min<uint64_t>(limit_ / 16, UINT32_MAX);
  }

  const size_t limit_;
  mutable Mutex mutex_;
  std::vector<Peer> peers_ ABSL_GUARDED_BY(mutex_);  // By rank.
  uint64_t last_waiter_id_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_AGENT_FLOW_CONTROL_H_
