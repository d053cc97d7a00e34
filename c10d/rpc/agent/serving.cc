// The serving side of AgentImpl (agent_impl.h): registering handlers, and
// taking each request from its arrival to its one answer.

#include <atomic>

#include "tandem/c10d/rpc/agent/agent_impl.h"

namespace tandem::c10d::rpc::internal {
namespace {

// Whether this thread is running a handler.
// A child that it forks is not, so this is a stamp and not a flag.
thread_local std::optional<ForkStamp> handler_start;

}  // namespace

// One request that is being served. It is shared by the task that runs its
// handler and, if the handler returns a Future, by that future's callback.
//
// It is finished when it is destroyed, or when its handler has returned without
// an answer and its caller has given up. Until then it counts in the agent's
// `num_serving_`, and holds its caller's credit. A request whose id is 0 came
// from Notify, and is never answered.
class AgentImpl::IncomingCallImpl final : public IncomingCall {
 public:
  IncomingCallImpl(std::shared_ptr<AgentImpl> agent, uint64_t id,
                   Request request, uint64_t baggage_id, Message message,
                   Credit credit)
      : agent_(std::move(agent)),
        id_(id),
        request_(std::move(request)),
        baggage_id_(baggage_id),
        credit_(credit),
        reader_(std::move(message), request_.caller, nullptr),
        function_(reader_.ReadText()),
        signature_(reader_.ReadText()) {}

  ~IncomingCallImpl() override {
    if (!is_answered_) Fail(Cancelled("the request was dropped"));
    on_stop_.reset();
    CountAsFinished();
  }

  const Request& request() const override { return request_; }
  Reader& arguments() override { return reader_; }
  std::string_view function() const { return function_; }
  bool expects_reply() const { return id_ != 0; }

  // Looks up the baggage that the request names, for its arguments, its handler
  // and its reply to use.
  void FindBaggage(const Extension* extension) {
    if (baggage_id_ != 0 && extension != nullptr) {
      baggage_ = extension->find_baggage(baggage_id_);
      reader_.set_baggage(baggage_);
    }
  }

  absl::Status CheckSignature(std::string_view signature) const override {
    if (signature == signature_) return absl::OkStatus();
    return InvalidArgument("it is %s, and was called as %s", signature,
                           signature_);
  }

  void Reply(PayloadWriter write_payload) override {
    if (!ClaimAnswer()) return;
    absl::StatusOr<Message> reply = agent_->BuildMessage(
        request_.caller, /*is_reply=*/true, baggage_, write_payload);
    if (!reply.ok()) return SendError(reply.status());
    const Credit credit = agent_->flow_control_.CreditFor(*reply, kReplyWindow);
    agent_->flow_control_.Charge(request_.caller, credit);
    Send(Kind::kReply, *std::move(reply), credit);
  }

  void Fail(const absl::Status& error) override {
    if (ClaimAnswer()) SendError(error);
  }

  // Runs `handler` with the request's baggage in scope, unless the caller has
  // given up or the agent has shut down. Holds the request back instead if the
  // caller has too many replies to read. `self` owns this object.
  void Run(const Handler& handler,
           const std::shared_ptr<IncomingCallImpl>& self) {
    {
      const MutexLock lock(agent_->mutex_);
      if (agent_->has_ended_ || request_.stop.stop_requested()) return;
      const bool is_urgent = credit_.bytes == 0;
      if (!is_urgent &&
          agent_->flow_control_.IsReplyWindowFull(request_.caller)) {
        return agent_->peers_[request_.caller].held_requests.push_back(self);
      }
    }
    // The handler's own calls may need this very window.
    if (credit_.window == kMaxDepth) ReturnCredit();
    {
      const DepthScope nested(credit_.window + 1);
      const BaggageScope scope(baggage_);
      handler_start.emplace();
      const absl::Status status =
          CatchExceptions([&] { return handler(self); });
      handler_start.reset();
      if (!status.ok()) Fail(status);
    }
    if (is_answered_) return;
    // The handler has returned a future, which may never become ready. It must
    // not hold up a shutdown once the caller has given up.
    on_stop_.emplace(request_.stop, [this] { CountAsFinished(); });
  }

 private:
  // Returns true to the first caller, if an answer is wanted. A child made by
  // fork leaves the answer to its parent.
  bool ClaimAnswer() {
    return id_ != 0 && !agent_->stamp_.inherited() &&
           !is_answered_.exchange(true);
  }

  // Frees the request's credit. Only the first call counts.
  void ReturnCredit() {
    agent_->ReturnCredit(request_.caller,
                         {credit_.window, std::exchange(credit_.bytes, 0)});
  }

  // Stops counting this request as being served. Only the first call counts.
  void CountAsFinished() {
    if (agent_->stamp_.inherited()) return;
    ReturnCredit();
    const MutexLock lock(agent_->mutex_);
    if (std::exchange(is_finished_, true)) return;
    agent_->stop_sources_.erase({request_.caller, id_});
    --agent_->num_serving_;
    agent_->NotifyIfIdle();
  }

  void SendError(const absl::Status& error) {
    // After a shutdown, the caller learns the real cause from kShutdown.
    if (const MutexLock lock(agent_->mutex_); agent_->has_ended_) return;
    Send(Kind::kError, {EncodeStatus(error, agent_->max_message_bytes_)});
  }

  // Sends the answer. If the caller is this worker, that completes its future
  // here, so the future's callbacks are sent to the pool as for a remote
  // caller.
  void Send(Kind kind, Message message, Credit credit = {}) {
    const tandem::internal::DeferUserCode defer(agent_->callbacks_);
    agent_->SendMessage(request_.caller, kind, id_, 0, std::move(message),
                        credit);
  }

  const std::shared_ptr<AgentImpl> agent_;
  // The caller's id for the call.
  const uint64_t id_;
  const Request request_;
  const uint64_t baggage_id_;
  std::shared_ptr<Baggage> baggage_;
  // Needs no lock: Run, `on_stop_` and the destructor use it in that order.
  Credit credit_;
  Reader reader_;
  // These two point into the message, which `reader_` owns at least until the
  // handler returns.
  const std::string_view function_;
  const std::string_view signature_;
  std::atomic<bool> is_answered_ = false;
  bool is_finished_ = false;  // Guarded by the agent's mutex.
  // Calls CountAsFinished if the caller gives up while the answer is pending.
  std::optional<std::stop_callback<std::function<void()>>> on_stop_;
};

bool AgentImpl::IsInHandler() {
  return handler_start && !handler_start->inherited();
}

absl::Status AgentImpl::Register(std::string_view name, Handler handler,
                                 const HandlerOptions& options) {
  TANDEM_RETURN_IF_ERROR(CheckNotInherited());
  auto registered =
      std::make_shared<const RegisteredHandler>(std::move(handler), options);
  const MutexLock lock(mutex_);
  if (has_ended_) return FailedPrecondition("this agent has shut down");
  if (handlers_.try_emplace(std::string(name), registered).second) {
    return absl::OkStatus();
  }
  return absl::AlreadyExistsError(
      absl::StrFormat("a function is already named \"%s\"", name));
}

void AgentImpl::Start() {
  if (stamp_.inherited()) return;
  std::vector<std::shared_ptr<IncomingCallImpl>> early;
  {
    const MutexLock lock(mutex_);
    is_started_ = true;
    early.swap(early_requests_);
  }
  for (std::shared_ptr<IncomingCallImpl>& request : early) {
    Dispatch(std::move(request));
  }
}

bool AgentImpl::is_serving() {
  if (stamp_.inherited()) return false;
  const MutexLock lock(mutex_);
  return is_started_ && !has_ended_;
}

void AgentImpl::AcceptRequest(int from, uint64_t id, uint64_t baggage_id,
                              Message message, Credit credit) {
  Request request = {from};
  {
    const MutexLock lock(mutex_);
    has_been_busy_ = true;
    ++num_serving_;
    if (id != 0) request.stop = stop_sources_[{from, id}].get_token();
  }
  Dispatch(std::make_shared<IncomingCallImpl>(shared_from_this(), id,
                                              std::move(request), baggage_id,
                                              std::move(message), credit));
}

void AgentImpl::Dispatch(std::shared_ptr<IncomingCallImpl> request) {
  std::shared_ptr<const RegisteredHandler> registered;
  std::shared_ptr<const Extension> extension;
  {
    const MutexLock lock(mutex_);
    if (!is_started_ && !has_ended_) {
      return early_requests_.push_back(std::move(request));
    }
    const auto found = handlers_.find(request->function());
    if (found != handlers_.end()) registered = found->second;
    extension = extension_;
  }
  if (registered == nullptr) {
    return request->Fail(absl::NotFoundError("no function has that name"));
  }
  request->FindBaggage(extension.get());
  HandlerPool& pool =
      registered->options.is_urgent ? *urgent_pool_ : *handler_pool_;
  const bool expects_reply = request->expects_reply();
  const int caller = request->request().caller;
  auto run = [registered = std::move(registered),
              request = std::move(request)](const absl::Status& refusal) {
    refusal.ok() ? request->Run(registered->handler, request)
                 : request->Fail(refusal);
  };
  pool.Execute({.function = std::move(run),
                .may_refuse = expects_reply,
                .caller = caller});
}

void AgentImpl::DispatchHeldRequests(int from) {
  std::vector<std::shared_ptr<IncomingCallImpl>> held;
  {
    const MutexLock lock(mutex_);
    held.swap(peers_[from].held_requests);
  }
  for (std::shared_ptr<IncomingCallImpl>& request : held) {
    Dispatch(std::move(request));
  }
}

void AgentImpl::StopRequests(int from, std::optional<uint64_t> id) {
  std::vector<std::stop_source> sources;
  {
    const MutexLock lock(mutex_);
    const auto end = stop_sources_.upper_bound({from, id.value_or(UINT64_MAX)});
    for (auto each = stop_sources_.lower_bound({from, id.value_or(0)});
         each != end; ++each) {
      sources.push_back(each->second);
    }
  }
  // Stopping runs the handlers' stop callbacks, which are user code.
  for (std::stop_source& source : sources) {
    callbacks_.Execute(
        [source = std::move(source)]() mutable { source.request_stop(); });
  }
}

absl::Status AgentImpl::ServeFetch(const std::shared_ptr<IncomingCall>& call) {
  const std::shared_ptr<RemoteReference> reference =
      call->arguments().ReadReference();
  TANDEM_RETURN_IF_ERROR(call->arguments().Finish());
  const OwnedValue& owned = reference->owned;
  if (owned.write == nullptr) {
    return InvalidArgument("the Remote's value has no codec");
  }
  TANDEM_RETURN_IF_ERROR(call->CheckSignature(
      absl::StrFormat("(remote<%s>) -> %s", owned.name, owned.name)));
  call->Reply([&](Writer& out) { owned.write(out, owned.value.get()); });
  return absl::OkStatus();
}

}  // namespace tandem::c10d::rpc::internal
