#include "tandem/c10d/rpc/agent/flow_control.h"

#include "tandem/core/status.h"

namespace tandem::c10d::rpc::internal {

Credit FlowControl::CreditFor(const Message& message, uint16_t window) const {
  // Roughly what the receiver allocates to keep track of a message, and of each
  // reference in it.
  constexpr uint64_t kMessageOverhead = 1024;
  constexpr uint64_t kReferenceOverhead = 128;
  uint64_t bytes = kMessageOverhead + message.body.size() +
                   kReferenceOverhead * message.references.size();
  for (const Storage& blob : message.blobs) bytes += blob.size();
  return {window, static_cast<uint32_t>(std::min(bytes, max_charge()))};
}

absl::Status FlowControl::Acquire(int to, Credit credit, Deadline deadline,
                                  const std::stop_token& stop) {
  uint64_t id = 0;
  Future<> outcome;
  {
    const MutexLock lock(mutex_);
    Window& window = peers_[to].windows[credit.window];
    if (!IsFull(to, credit.window)) {
      window.used += credit.bytes;
      return absl::OkStatus();
    }
    id = ++last_waiter_id_;
    Waiter& waiter = window.waiters[id];
    waiter.bytes = credit.bytes;
    outcome = waiter.outcome.future();
  }
  // Ends the wait with `error`, unless the credit has been given meanwhile.
  const auto give_up = [&](const absl::Status& error) {
    const MutexLock lock(mutex_);
    if (auto entry = peers_[to].windows[credit.window].waiters.extract(id)) {
      entry.mapped().outcome.Set(error);
    }
  };
  const std::stop_callback on_stop(
      stop, [&] { give_up(Cancelled("the call was cancelled")); });
  if (!outcome.WaitFor(deadline.Remaining())) {
    give_up(DeadlineExceeded(
        "the call timed out before it was sent: the earlier requests fill the "
        "backlog, and max_backlog_bytes is %d",
        limit_));
  }
  return outcome.Wait();
}

void FlowControl::Charge(int to, Credit credit) {
  const MutexLock lock(mutex_);
  peers_[to].windows[credit.window].used += credit.bytes;
}

bool FlowControl::IsReplyWindowFull(int to) const {
  const MutexLock lock(mutex_);
  return IsFull(to, kReplyWindow);
}

bool FlowControl::Refund(int from, uint16_t window, uint64_t bytes) {
  const MutexLock lock(mutex_);
  uint64_t& used = peers_[from].windows[window].used;
  used -= std::min(used, bytes);
  AdmitWaiters(from, window);
  return used <= limit_ / 2;
}

uint64_t FlowControl::Free(int from, Credit credit) {
  const MutexLock lock(mutex_);
  uint64_t& owed = peers_[from].windows[credit.window].owed;
  owed += credit.bytes;
  return owed >= max_charge() ? std::exchange(owed, 0) : 0;
}

void FlowControl::Close(int peer) {
  const MutexLock lock(mutex_);
  peers_[peer].is_closed = true;
  for (uint16_t depth = 0; depth <= kMaxDepth; ++depth) {
    AdmitWaiters(peer, depth);
  }
}

bool FlowControl::IsFull(int peer, uint16_t window) const {
  return !peers_[peer].is_closed && peers_[peer].windows[window].used >= limit_;
}

void FlowControl::AdmitWaiters(int peer, uint16_t window) {
  Window& accounts = peers_[peer].windows[window];
  while (!accounts.waiters.empty() && !IsFull(peer, window)) {
    auto oldest = accounts.waiters.extract(accounts.waiters.begin());
    accounts.used += oldest.mapped().bytes;
    oldest.mapped().outcome.Set();
  }
}

}  // namespace tandem::c10d::rpc::internal
