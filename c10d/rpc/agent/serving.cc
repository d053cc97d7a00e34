// A request, from its arrival to its one answer.

#include <atomic>

#include "tandem/c10d/rpc/agent/agent_impl.h"

namespace tandem::c10d::rpc::internal {
namespace {

thread_local bool is_in_handler = false;

}  // namespace

class AgentImpl::Served final : public Incoming {
 public:
  Served(std::shared_ptr<AgentImpl> board, uint64_t id, Request request,
         uint64_t baggage_id, Message message)
      : board_(std::move(board)),
        id_(id),
        request_(std::move(request)),
        baggage_id_(baggage_id),
        reader_(std::move(message), request_.caller, nullptr),
        function_(reader_.ReadText()),
        signature_(reader_.ReadText()) {}

  ~Served() override {
    if (!is_answered_) Fail(Cancelled("the request was dropped"));
    on_stop_.reset();
    CountAsFinished();
  }

  const Request& request() const override { return request_; }
  Reader& arguments() override { return reader_; }
  std::string_view function() const { return function_; }

  void FindBaggage(const Extension* extension) {
    if (baggage_id_ != 0 && extension != nullptr) {
      reader_.set_baggage(extension->find(baggage_id_));
    }
  }

  absl::Status Expect(std::string_view signature) const override {
    if (signature == signature_) return absl::OkStatus();
    return InvalidArgument("it is %s, and was called as %s", signature,
                           signature_);
  }

  void Reply(Fill fill) override {
    if (id_ == 0 || is_answered_.exchange(true)) return;
    absl::StatusOr<Message> reply = board_->Compose(
        request_.caller, /*is_reply=*/true, reader_.baggage(), fill);
    if (!reply.ok()) return SendError(reply.status());
    Send(Kind::kReply, *std::move(reply));
  }

  void Fail(const absl::Status& error) override {
    if (id_ != 0 && !is_answered_.exchange(true)) SendError(error);
  }

  void Run(const Handler& handler, const std::shared_ptr<Incoming>& self) {
    {
      const MutexLock lock(board_->mutex_);
      if (board_->has_ended_ || request_.stop.stop_requested()) return;
    }
    {
      const BaggageScope scope(reader_.baggage());
      is_in_handler = true;
      const absl::Status status =
          CatchExceptions([&] { return handler(self); });
      is_in_handler = false;
      if (!status.ok()) Fail(status);
    }
    // Its future may never end, and a shutdown must not wait for an answer that
    // no one wants.
    if (!is_answered_) {
      on_stop_.emplace(request_.stop, [this] { CountAsFinished(); });
    }
  }

 private:
  void CountAsFinished() {
    const MutexLock lock(board_->mutex_);
    if (std::exchange(is_finished_, true)) return;
    board_->stops_.erase({request_.caller, id_});
    if (--board_->serving_ == 0) board_->changed_.NotifyAll();
  }

  void SendError(const absl::Status& error) {
    // The goodbye says why the call has failed.
    if (const MutexLock lock(board_->mutex_); board_->has_ended_) return;
    Send(Kind::kError, {EncodeStatus(error, board_->max_message_bytes_)});
  }

  // A caller on this worker has its callbacks run as any other's are.
  void Send(Kind kind, Message message) {
    const tandem::internal::DeferUserCode defer(board_->callbacks_);
    board_->Post(request_.caller, kind, id_, 0, std::move(message));
  }

  const std::shared_ptr<AgentImpl> board_;
  const uint64_t id_;
  const Request request_;
  const uint64_t baggage_id_;
  Reader reader_;
  const std::string_view function_;  // In the reader, as is the next.
  const std::string_view signature_;
  std::atomic<bool> is_answered_ = false;
  bool is_finished_ = false;  // Under the board's lock.
  std::optional<std::stop_callback<std::function<void()>>> on_stop_;
};

bool AgentImpl::IsInHandler() { return is_in_handler; }

absl::Status AgentImpl::Register(std::string_view name, Handler handler,
                                 const HandlerOptions& options) {
  auto registered =
      std::make_shared<const Registered>(std::move(handler), options);
  const MutexLock lock(mutex_);
  if (has_ended_) return FailedPrecondition("this agent has shut down");
  if (handlers_.try_emplace(std::string(name), registered).second) {
    return absl::OkStatus();
  }
  return absl::AlreadyExistsError(
      absl::StrFormat("a function is already named \"%s\"", name));
}

void AgentImpl::Start() {
  std::vector<std::shared_ptr<Served>> early;
  {
    const MutexLock lock(mutex_);
    is_started_ = true;
    early.swap(early_);
  }
  for (std::shared_ptr<Served>& request : early) Dispatch(std::move(request));
}

bool AgentImpl::is_serving() {
  const MutexLock lock(mutex_);
  return is_started_ && !has_ended_;
}

void AgentImpl::Admit(int from, uint64_t id, uint64_t baggage_id,
                      Message message) {
  Request request = {from};
  {
    const MutexLock lock(mutex_);
    has_been_busy_ = true;
    ++serving_;
    if (id != 0) request.stop = stops_[{from, id}].get_token();
  }
  Dispatch(std::make_shared<Served>(shared_from_this(), id, std::move(request),
                                    baggage_id, std::move(message)));
}

void AgentImpl::Dispatch(std::shared_ptr<Served> request) {
  std::shared_ptr<const Registered> registered;
  std::shared_ptr<const Extension> extension;
  {
    const MutexLock lock(mutex_);
    if (!is_started_ && !has_ended_) {
      return early_.push_back(std::move(request));
    }
    const auto found = handlers_.find(request->function());
    if (found != handlers_.end()) registered = found->second;
    extension = extension_;
  }
  if (registered == nullptr) {
    return request->Fail(absl::NotFoundError("no function has that name"));
  }
  request->FindBaggage(extension.get());
  Executor& executor = registered->options.is_urgent
                           ? static_cast<Executor&>(callbacks_)
                           : handler_pool_;
  executor.Execute([self = shared_from_this(),
                    registered = std::move(registered),
                    request = std::move(request)]() mutable {
    const std::shared_ptr<Served> held = std::move(request);
    held->Run(registered->handler, held);
  });
}

void AgentImpl::StopRequests(int from, std::optional<uint64_t> id) {
  std::vector<std::stop_source> sources;
  {
    const MutexLock lock(mutex_);
    const auto end = stops_.upper_bound({from, id.value_or(UINT64_MAX)});
    for (auto each = stops_.lower_bound({from, id.value_or(0)}); each != end;
         ++each) {
      sources.push_back(each->second);
    }
  }
  // The user's callbacks may hang on them.
  for (std::stop_source& source : sources) {
    callbacks_.Execute(
        [source = std::move(source)]() mutable { source.request_stop(); });
  }
}

absl::Status AgentImpl::Fetch(const std::shared_ptr<Incoming>& call) {
  const std::shared_ptr<Hold> hold = call->arguments().ReadReference();
  TANDEM_RETURN_IF_ERROR(call->arguments().Finish());
  const Kept& kept = hold->kept;
  if (kept.write == nullptr) return InvalidArgument("its value has no codec");
  TANDEM_RETURN_IF_ERROR(call->Expect(
      absl::StrFormat("(remote<%s>) -> %s", kept.name, kept.name)));
  call->Reply([&](Writer& out) { kept.write(out, kept.value.get()); });
  return absl::OkStatus();
}

}  // namespace tandem::c10d::rpc::internal
