// The shutdown of AgentImpl (agent_impl.h), and its termination detection: how
// the workers agree that no call is in flight anywhere. A barrier would not do,
// since a handler or callback may make new calls after its worker has arrived.
//
// A worker is idle when it has no pending call, no unfinished request, and no
// callback queued or running. Each worker in Shutdown repeats this round:
//
//   1. Wait until idle. This moment is the worker's snapshot for the round.
//   2. Wait until the peers have confirmed that they have received all the
//      requests that it has sent them.
//   3. Report to Membership, which floods the reports. The report says whether
//      the worker has been busy, that is, has made a call or received a
//      request, between its previous snapshot and this one.
//   4. Wait for this round's report from every worker that is not lost.
//   5. Stop if no report says busy. Otherwise begin the next round.
//
// Step 2 is needed because a report travels through other workers, and so may
// overtake a request. Round 0 skips it, so that a worker which has not called
// Shutdown keeps nobody else from reporting, and is alone named at a timeout.
// In return, rounds 0 and 1 always count as busy.
//
// Nothing is in flight after a round r in which no one was busy. Take any
// request, and its sender's snapshot of round r - 1:
//
//   - If the request was sent before that snapshot, it was confirmed before
//     round r - 1 ended, and so arrived before the receiver's snapshot of round
//     r. The receiver was not busy, so it had the request before its own
//     snapshot of round r - 1, and was idle then: the request was finished.
//   - If it was sent between the two snapshots, the sender was busy in round r.
//   - After round r, no handler or callback is left to send one.
//
// A loss starts the rounds again from 0, among the remaining workers. Each
// takes its first snapshot after it has read the lost worker's last frame, so
// the first case covers that worker's requests too. A lost worker makes
// Shutdown return its error.
//
// A worker that sees the last round end sends kShutdown on its links and closes
// them. A peer that receives it knows that the job is quiescent, and does the
// same.

#include <optional>
#include <vector>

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
  std::optional<absl::Status> outcome;
  // Waits for `condition`, or until `outcome` is known. Returns false if the
  // deadline passes first.
  const auto await = [&](absl::FunctionRef<bool()> condition) {
    return WaitUntil(deadline, [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      if (has_ended_) {
        outcome = Cancelled("ShutdownNow was called meanwhile");
      } else if (membership_.is_quiescent()) {
        outcome = absl::OkStatus();
      }
      return outcome.has_value() || condition();
    });
  };
  while (true) {
    std::optional<Membership::Round> round;
    const auto has_round_begun = [&] {
      round = membership_.RoundToReportIn();
      return round.has_value();
    };
    if (!await(has_round_begun)) {
      return BlameForTimeout(membership_.AwaitedWorkers(), timeout);
    }
    if (outcome) return *outcome;

    bool was_busy = false;
    // Clears the busy flag under the same lock as the check, so no call is
    // missed.
    const auto is_idle = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      awaits_idle_ = !IsIdle();
      if (awaits_idle_) return false;
      was_busy = std::exchange(has_been_busy_, false);
      return true;
    };
    if (!await(is_idle)) return BlameForTimeout({}, timeout);

    if (round->number > 0) {
      const uint64_t ticket = network_.RequestConfirmation();
      // A request that waits for a descriptor may never be confirmed. The
      // network tries again soon, and then sets the error anew.
      {
        const MutexLock lock(mutex_);
        connect_error_ = absl::OkStatus();
      }
      const auto is_confirmed = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
        if (!connect_error_.ok()) outcome = connect_error_;
        return outcome.has_value() || network_.Unconfirmed(ticket).empty();
      };
      if (!await(is_confirmed)) {
        return BlameForTimeout(network_.Unconfirmed(ticket), timeout);
      }
    }
    if (outcome) return *outcome;
    membership_.ReportIdle(*round, was_busy || round->number < 2);
  }
}

absl::Status AgentImpl::BlameForTimeout(const std::vector<int>& ranks,
                                        absl::Duration timeout) const {
  if (ranks.empty()) {
    return DeadlineExceeded("after %s this worker still has calls in flight",
                            absl::FormatDuration(timeout));
  }
  return Blame(DeadlineExceeded("after %s, %s (%s) had not called it, or "
                                "still had calls in flight",
                                absl::FormatDuration(timeout), names_[ranks[0]],
                                DescribeRanks(ranks)),
               ranks);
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
    membership_.Stop();
    // The workers that have no link to this one hear from those that do.
    for (int peer = 0; peer < std::ssize(names_); ++peer) {
      if (peer != rank_) {
        network_.link(peer)->Send({Kind::kShutdown, 0, is_orderly ? 1U : 0U},
                                  /*connects=*/false);
      }
    }
    changed_.NotifyAll();
    // Peers answer kShutdown by hanging up. Wait briefly for that, since
    // closing first could discard frames that they have yet to read.
    if (is_orderly) {
      WaitUntil(Deadline::After(absl::Seconds(1)),
                [&] { return !network_.HasLinksInUse(); });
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
