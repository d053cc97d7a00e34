// The calling side of AgentImpl (agent_impl.h): sending a request, and
// completing the call exactly once, by a reply, an error, a timeout or a
// cancellation.

#include <algorithm>

#include "tandem/c10d/rpc/agent/agent_impl.h"

namespace tandem::c10d::rpc::internal {

absl::StatusOr<int> AgentImpl::RankOf(const Worker& worker) const {
  if (const int* const rank = std::get_if<int>(&worker)) {
    if (*rank >= 0 && *rank < std::ssize(names_)) return *rank;
    return absl::NotFoundError(absl::StrFormat(
        "there is no rank %d among %d workers", *rank, names_.size()));
  }
  const std::string_view name = std::get<std::string_view>(worker);
  const auto found = std::ranges::find(names_, name);
  if (found != names_.end()) return static_cast<int>(found - names_.begin());
  return absl::NotFoundError(
      absl::StrFormat("no worker is named \"%s\"", name));
}

absl::Status AgentImpl::AnnotateWithCall(const PendingCall& call,
                                         const absl::Status& error) const {
  return Annotate(error, call.to < 0
                             ? call.function
                             : call.function + " on " + names_[call.to]);
}

absl::Status AgentImpl::Call(const CallOptions& options, const Worker& to,
                             std::string_view function,
                             std::string_view signature,
                             PayloadWriter write_payload,
                             Completion completion) {
  const absl::StatusOr<int> rank = RankOf(to);
  if (completion.callee != nullptr) *completion.callee = rank.value_or(-1);
  const absl::Duration timeout = options.timeout.value_or(call_timeout_);
  PendingCall call = {
      rank.value_or(-1),        std::string(function), timeout,
      Deadline::After(timeout), std::move(completion), BaggageScope::Current()};
  if (call.baggage && call.baggage->agent() != this) call.baggage = nullptr;
  absl::Status status = rank.ok()
                            ? TryCall(options, signature, write_payload, call)
                            : rank.status();
  if (status.ok()) return status;
  absl::Status error = AnnotateWithCall(call, status);
  if (call.completion.function) call.completion.function(error);
  return error;
}

void AgentImpl::PollForReply(int callee, absl::FunctionRef<bool()> is_over) {
  // The frames that this thread may handle have nothing to do with its own
  // call.
  const DepthScope outermost(0);
  network_.Poll(callee, is_over);
}

absl::Status AgentImpl::TryCall(const CallOptions& options,
                                std::string_view signature,
                                PayloadWriter write_payload,
                                PendingCall& call) {
  TANDEM_RETURN_IF_ERROR(CheckNotInherited());
  const int to = call.to;
  if (options.stop.stop_requested()) return Cancelled("the call was cancelled");
  TANDEM_ASSIGN_OR_RETURN(Message message,
                          BuildMessage(
                              to, /*is_reply=*/false, call.baggage,
                              [&](Writer& out) {
                                out.WriteText(call.function);
                                out.WriteText(signature);
                                write_payload(out);
                              }));
  // The credit is not given back on the errors below, since no later call to
  // that worker can be sent either.
  Credit credit = {call.depth};
  if (!options.is_urgent) {
    credit = flow_control_.CreditFor(message, call.depth);
    TANDEM_RETURN_IF_ERROR(
        flow_control_.Acquire(to, credit, call.deadline, options.stop));
  }
  const uint64_t baggage_id = call.baggage ? call.baggage->id() : 0;
  uint64_t id = 0;
  {
    const MutexLock lock(mutex_);
    if (has_ended_) return FailedPrecondition("this agent has shut down");
    TANDEM_RETURN_IF_ERROR(peers_[to].loss);
    has_been_busy_ = true;
    if (call.completion.function) {
      id = ++last_call_id_;
      if (extension_ != nullptr) {
        call.baggage = extension_->baggage_for_reply(call.baggage);
      }
      deadlines_.emplace(call.deadline, id);
      if (call.deadline < timer_deadline_) {
        timer_deadline_ = call.deadline;
        network_.Wake();
      }
      pending_.emplace(id, std::move(call));
    }
  }
  SendMessage(to, Kind::kRequest, id, baggage_id, std::move(message), credit);
  if (!options.stop.stop_possible()) return absl::OkStatus();

  // Register for cancellation only after sending, so that kCancel cannot
  // overtake the request, and outside the lock, since the callback may run at
  // once.
  auto on_stop = std::make_unique<std::stop_callback<std::function<void()>>>(
      options.stop, [weak = weak_from_this(), id] {
        const auto self = weak.lock();
        if (self != nullptr && !self->stamp_.inherited()) {
          const tandem::internal::DeferUserCode defer(self->callbacks_);
          self->Complete(id, Cancelled("the call was cancelled"),
                         /*tells_callee=*/true);
        }
      });
  const MutexLock lock(mutex_);
  if (const auto found = pending_.find(id); found != pending_.end()) {
    found->second.on_stop.swap(on_stop);
  }
  return absl::OkStatus();
}

void AgentImpl::Complete(uint64_t id, absl::StatusOr<Message> reply,
                         bool tells_callee) {
  decltype(pending_)::node_type entry;
  {
    const MutexLock lock(mutex_);
    entry = pending_.extract(id);
    if (!entry) return;
    deadlines_.erase({entry.mapped().deadline, id});
    ++num_completing_;
  }
  PendingCall& call = entry.mapped();
  const DepthScope scope(call.depth);  // For the future's callbacks.
  if (tells_callee) SendMessage(call.to, Kind::kCancel, id);
  if (!reply.ok()) {
    call.completion.function(AnnotateWithCall(call, reply.status()));
  } else {
    Reader reader(*std::move(reply), call.to, std::move(call.baggage));
    if (call.completion.runs_user_code) {
      callbacks_.Execute([function = std::move(call.completion.function),
                          reader = std::move(reader)]() mutable {
        function(std::move(reader));
      });
    } else {
      call.completion.function(std::move(reader));
    }
  }
  const MutexLock lock(mutex_);
  --num_completing_;
  NotifyIfIdle();
}

Deadline AgentImpl::OnTimer() {
  while (true) {
    uint64_t id = 0;
    absl::Duration timeout;
    {
      const MutexLock lock(mutex_);
      timer_deadline_ =
          deadlines_.empty() ? Deadline::Never() : deadlines_.begin()->first;
      // Ask for a timer within the default timeout even if no call is pending.
      // New calls with that timeout then expire later, and need not wake the
      // I/O thread.
      if (!timer_deadline_.Expired()) {
        return timer_deadline_ =
                   std::min(timer_deadline_, Deadline::After(call_timeout_));
      }
      id = deadlines_.begin()->second;
      timeout = pending_.at(id).timeout;
    }
    Complete(id,
             DeadlineExceeded("no reply came within %s",
                              absl::FormatDuration(timeout)),
             /*tells_callee=*/true);
  }
}

void AgentImpl::FailCalls(absl::FunctionRef<bool(int)> is_affected,
                          const absl::Status& error, bool tells_callee) {
  std::vector<uint64_t> ids;
  {
    const MutexLock lock(mutex_);
    for (const auto& [id, call] : pending_) {
      if (is_affected(call.to)) ids.push_back(id);
    }
  }
  for (const uint64_t id : ids) Complete(id, error, tells_callee);
}

}  // namespace tandem::c10d::rpc::internal
