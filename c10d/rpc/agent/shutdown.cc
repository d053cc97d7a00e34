// The shutdown of AgentImpl (agent_impl.h), and its termination detection: how
// the workers agree that no call is in flight anywhere. A barrier would not do,
// since a handler or callback may make new calls after its worker has arrived.
//
// A worker is idle when it has no pending call, no unfinished request, and no
// callback queued or running. Each worker in Shutdown repeats this round:
//
//   1. Wait until idle.
//   2. Send kIdleReport to every worker, itself included. The report says
//      whether it has been busy, that is, has made a call or received a
//      request, since its previous report. A first report always says so.
//   3. Wait for this round's report from every worker that is not lost.
//   4. Stop if no report says busy. Otherwise begin the next round.
//
// Nothing is in flight after a round r in which no one was busy. Take any
// request, and its sender's report of round r - 1:
//
//   - If the request was sent before that report, it also arrived before it,
//     since links keep order, and so before the receiver reported in round r.
//     The receiver was not busy, so it had the request before its own report
//     of round r - 1, and was idle then: the request was finished.
//   - If it was sent between the two reports, the sender was busy in round r.
//   - After round r, no handler or callback is left to send one.
//
// All workers see the same reports, so they stop in the same round. Each then
// sends kShutdown and closes its links. A lost worker is not waited for, but
// makes Shutdown return its error.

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
  TANDEM_RETURN_IF_ERROR(Annotate(CheckNotInherited(), "Shutdown"));
  if (IsInHandler() || CallbackExecutor::IsInTask()) {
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
  // Requests that are queued until Start would keep this worker from being
  // idle.
  Start();
  absl::Status status = AwaitQuiescence(timeout);
  const bool is_quiescent = status.ok();
  {
    const MutexLock lock(mutex_);
    // A peer that finished the last round sooner may have closed its link
    // already.
    for (const Peer& peer : peers_) {
      if (!peer.had_orderly_shutdown) status.Update(peer.loss);
    }
  }
  End(/*is_orderly=*/is_quiescent);
  return Annotate(status, "Shutdown");
}

absl::Status AgentImpl::AwaitQuiescence(absl::Duration timeout)
    ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const Deadline deadline = Deadline::After(timeout);
  for (size_t round = 0; true; ++round) {
    bool was_busy = false;
    // Clears the busy flag under the same lock as the check, so no call is
    // missed.
    const auto is_idle = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      if (!has_ended_ &&
          (!pending_.empty() || num_serving_ + num_completing_ > 0)) {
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
      SendMessage(peer, Kind::kIdleReport, 0, was_busy ? 1 : 0);
    }

    std::vector<int> missing;
    bool was_stopped = false;
    // This check gathers the reports into `was_busy`, and the ranks still
    // awaited into `missing`.
    const auto has_all_reports = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      missing.clear();
      for (int rank = 0; rank < std::ssize(peers_); ++rank) {
        const Peer& peer = peers_[rank];
        if (peer.idle_reports.size() > round) {
          was_busy |= peer.idle_reports[round];
        } else if (peer.loss.ok()) {
          missing.push_back(rank);
        }
      }
      was_stopped = has_ended_;
      return was_stopped || missing.empty();
    };
    if (!WaitUntil(deadline, has_all_reports)) {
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
  if (stamp_.inherited()) return;
  // These are destroyed last, outside the lock. The handlers must be dropped
  // because they may hold this agent's Client, which would be a reference
  // cycle.
  decltype(handlers_) handlers;
  std::shared_ptr<const Extension> extension;
  std::vector<std::shared_ptr<IncomingCallImpl>> early;
  std::call_once(end_once_, [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const tandem::internal::DeferUserCode defer(callbacks_);
    {
      const MutexLock lock(mutex_);
      has_ended_ = true;
      handlers.swap(handlers_);
      extension.swap(extension_);
      early.swap(early_requests_);
    }
    for (int peer = 0; peer < std::ssize(names_); ++peer) {
      if (peer != rank_) {
        SendMessage(peer, Kind::kShutdown, 0, is_orderly ? 1 : 0);
      }
    }
    changed_.NotifyAll();
    // Peers answer kShutdown by hanging up. Wait briefly until only this worker
    // is left, since closing first could discard frames that they have yet to
    // read.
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
      flow_control_.Close(peer);
      StopRequests(peer, std::nullopt);
      DispatchHeldRequests(peer);  // Drops them, as there are no handlers.
    }
    reference_counter_.Clear();
    if (extension != nullptr) {
      callbacks_.Execute(
          [=, rank = rank_] { extension->on_worker_lost(rank, ended); });
    }
  });
}

// Tasks share ownership of the agent. Without this wait, a pool thread could be
// destroying the agent while the process exits.
void AgentImpl::JoinThreads() {
  if (stamp_.inherited()) return;
  handler_pool_->Join();
  urgent_pool_->Join();
  callbacks_.Join();  // Last, since a handler may cause callbacks.
}

}  // namespace tandem::c10d::rpc::internal
