// How workers learn that no call is in flight anywhere.
//
// They go through waves. A worker sends its next when it is idle and has
// everyone's last, and says whether it has been busy since its own last. Links
// keep order, so a request that was on its way during one wave makes its
// receiver busy in the next. A wave in which no one has been busy thus ends it,
// and all see the same one.

#include <algorithm>

#include "tandem/c10d/rpc/agent/agent_impl.h"

namespace tandem::c10d::rpc::internal {

bool AgentImpl::WaitUntil(Deadline deadline,
                          absl::FunctionRef<bool()> condition) {
  while (true) {
    const EventCount::Ticket ticket = changed_.PrepareWait();
    if (const MutexLock lock(mutex_); condition()) return true;
    if (deadline.Expired()) return false;
    changed_.Wait(ticket, deadline);
  }
}

absl::Status AgentImpl::Shutdown(absl::Duration timeout) {
  if (IsInHandler() || Callbacks::IsInTask()) {
    return FailedPrecondition(
        "Shutdown: a handler or callback cannot wait for itself; use "
        "ShutdownNow");
  }
  {
    const MutexLock lock(mutex_);
    if (has_ended_ || std::exchange(is_shutting_down_, true)) {
      return FailedPrecondition(
          "Shutdown: this agent has shut down, or is doing so");
    }
  }
  Start();
  absl::Status status = AwaitQuiet(timeout);
  const bool is_quiet = status.ok();
  {
    const MutexLock lock(mutex_);
    for (const Peer& peer : peers_) {
      if (!peer.left_in_order) status.Update(peer.loss);
    }
  }
  End(/*is_orderly=*/is_quiet);
  return Annotate(status, "Shutdown");
}

absl::Status AgentImpl::AwaitQuiet(absl::Duration timeout)
    ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const Deadline deadline = Deadline::After(timeout);
  for (size_t wave = 0; true; ++wave) {
    bool was_busy = false;
    const auto is_idle = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      if (!has_ended_ && (!pending_.empty() || serving_ + completing_ > 0)) {
        return false;
      }
      was_busy = std::exchange(has_been_busy_, false);
      return true;
    };
    if (!WaitUntil(deadline, is_idle)) {
      return DeadlineExceeded("after %s this worker still has calls in flight",
                              absl::FormatDuration(timeout));
    }
    for (int peer = 0; peer < std::ssize(names_); ++peer) {
      Post(peer, Kind::kWave, 0, was_busy ? 1 : 0);
    }

    std::vector<int> missing;
    bool was_stopped = false;
    const auto has_all = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      missing.clear();
      for (int rank = 0; rank < std::ssize(peers_); ++rank) {
        const Peer& peer = peers_[rank];
        if (peer.waves.size() > wave) {
          was_busy |= peer.waves[wave];
        } else if (peer.loss.ok()) {
          missing.push_back(rank);
        }
      }
      was_stopped = has_ended_;
      return was_stopped || missing.empty();
    };
    if (!WaitUntil(deadline, has_all)) {
      return Blame(DeadlineExceeded("after %s, %s (%s) had not called it, or "
                                    "still had calls in flight",
                                    absl::FormatDuration(timeout),
                                    names_[missing[0]], DescribeRanks(missing)),
                   missing);
    }
    if (was_stopped) return Cancelled("ShutdownNow was called meanwhile");
    if (!was_busy) return absl::OkStatus();
  }
}

void AgentImpl::End(bool is_orderly) {
  decltype(handlers_) handlers;  // They may hold this agent's Client.
  std::shared_ptr<const Extension> extension;
  std::vector<std::shared_ptr<Served>> early;
  std::call_once(end_once_, [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const tandem::internal::DeferUserCode defer(callbacks_);
    {
      const MutexLock lock(mutex_);
      has_ended_ = true;
      handlers.swap(handlers_);
      extension.swap(extension_);
      early.swap(early_);
    }
    for (int peer = 0; peer < std::ssize(names_); ++peer) {
      if (peer != rank_) Post(peer, Kind::kGoodbye, 0, is_orderly ? 1 : 0);
    }
    changed_.NotifyAll();
    // Peers answer by hanging up. Closing first could discard what they have
    // yet to read.
    if (is_orderly) {
      WaitUntil(Deadline::After(absl::Seconds(1)),
                [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
                  return std::ranges::count_if(peers_, [](const Peer& peer) {
                           return peer.loss.ok();
                         }) == 1;
                });
    }
    network_.Stop();
    const absl::Status ended = Cancelled("this agent has shut down");
    FailCalls([](int) { return true; }, ended);
    for (int peer = 0; peer < std::ssize(names_); ++peer) {
      StopRequests(peer, std::nullopt);
    }
    references_.Clear();
    if (extension != nullptr) {
      callbacks_.Execute(
          [=, rank = rank_] { extension->on_lost(rank, ended); });
    }
  });
}

// Otherwise one of them could be freeing all this while the process exits.
void AgentImpl::JoinThreads() {
  handler_pool_.Join();  // First, since a handler may cause callbacks.
  callbacks_.Join();
}

}  // namespace tandem::c10d::rpc::internal
