// AgentImpl's creation, and the sending and receiving of its messages.

#include "tandem/c10d/rpc/agent/agent_impl.h"

#include <algorithm>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/core/os/limits.h"

namespace tandem::c10d::rpc::internal {
namespace {

// Whether this thread is running a task of a CallbackExecutor.
// A child that it forks is not, so this is a stamp and not a flag.
thread_local std::optional<ForkStamp> task_start;

}  // namespace

absl::StatusOr<std::shared_ptr<AgentImpl>> AgentImpl::Create(
    Roster& roster, const AgentOptions& options) {
  TANDEM_ASSIGN_OR_RETURN(const Allocator heap,
                          allocator::CachingAllocator::Create(Device::Cpu()));
  std::shared_ptr<AgentImpl> agent(new AgentImpl(roster, options, heap),
                                   DeleteUnlessInherited());
  TANDEM_RETURN_IF_ERROR(
      agent->Register(kFetch, ServeFetch, {.is_urgent = true}));
  // Later on, nobody could be told that a thread was refused.
  TANDEM_RETURN_IF_ERROR(agent->callbacks_.StartFirstThread());
  return agent;
}

AgentImpl::AgentImpl(Roster& roster, const AgentOptions& options,
                     Allocator heap)
    : rank_(roster.rank),
      names_(roster.names),
      members_(roster.members),
      max_message_bytes_(roster.max_message_bytes),
      call_timeout_(options.timeout),
      heap_(std::move(heap)),
      network_(roster, heap_, *this, callbacks_),
      membership_(rank_, members_, roster.neighbours, network_),
      reference_counter_(rank_, static_cast<int>(names_.size()), network_),
      flow_control_(static_cast<int>(names_.size()), roster.max_backlog_bytes),
      peers_(names_.size()),
      handler_pool_(
          NewHandlerPool(options.threads, options.max_handler_threads)),
      urgent_pool_(NewHandlerPool(options.max_handler_threads,
                                  options.max_handler_threads)) {}

std::shared_ptr<HandlerPool> AgentImpl::NewHandlerPool(int max_running,
                                                       int max_threads) {
  return std::make_shared<HandlerPool>(
      max_running, max_threads, std::bind_front(&Network::Poll, &network_));
}

absl::Status AgentImpl::Connect(absl::Span<const int> neighbours,
                                Deadline deadline) {
  network_.Start();
  return network_.ConnectAll(neighbours, deadline);
}

void AgentImpl::CallbackExecutor::Execute(Task task) {
  {
    const MutexLock lock(agent_.mutex_);
    ++agent_.num_completing_;
  }
  threads_.Execute([agent = agent_.shared_from_this(), task = std::move(task),
                    depth = DepthScope::Current()]() mutable {
    const DepthScope scope(depth);
    task_start.emplace();
    tandem::internal::RunIgnoringExceptions(std::move(task));
    task_start.reset();
    const MutexLock lock(agent->mutex_);
    --agent->num_completing_;
    agent->NotifyIfIdle();
  });
}

bool AgentImpl::CallbackExecutor::IsInTask() {
  return task_start && !task_start->inherited();
}

bool AgentImpl::HasLostAPeer() {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(peers_,
                             [](const Peer& peer) { return !peer.loss.ok(); });
}

absl::Status AgentImpl::SetExtension(Extension extension) {
  TANDEM_RETURN_IF_ERROR(CheckNotInherited());
  const MutexLock lock(mutex_);
  if (extension_ != nullptr || is_started_) {
    return FailedPrecondition(
        "the agent has been started, or has that extension already");
  }
  extension_ = std::make_shared<Extension>(std::move(extension));
  return absl::OkStatus();
}

absl::StatusOr<Message> AgentImpl::BuildMessage(
    int to, bool is_reply, std::shared_ptr<Baggage> baggage,
    PayloadWriter write_payload) {
  BlobAllocator* const blob_allocator =
      to == rank_ ? static_cast<BlobAllocator*>(this) : network_.link(to);
  Writer writer(blob_allocator, to, max_message_bytes_, is_reply,
                std::move(baggage));
  writer.Fail(CatchExceptions([&] {
    write_payload(writer);
    return absl::OkStatus();
  }));
  TANDEM_ASSIGN_OR_RETURN(Message message, std::move(writer).Finish());
  for (const std::shared_ptr<RemoteReference>& reference : message.references) {
    if (reference->agent.lock().get() != this) {
      return InvalidArgument("a Remote belongs to another agent");
    }
  }
  return message;
}

void AgentImpl::SendMessage(int to, Kind kind, uint64_t id, uint64_t detail,
                            Message message, Credit credit) {
  if (to == rank_) {
    return Deliver(to, kind, id, detail, std::move(message), credit);
  }
  Frame frame = {kind, id, detail, std::move(message.body)};
  frame.blobs = std::move(message.blobs);
  frame.credit = credit;
  for (const std::shared_ptr<RemoteReference>& reference : message.references) {
    frame.references.push_back(reference_counter_.Export(reference, to));
  }
  network_.link(to)->Send(std::move(frame));
}

absl::Status AgentImpl::OnFrame(int from, Frame frame) {
  if (CountsReferences(frame.kind)) {
    return reference_counter_.OnFrame(from, frame);
  }
  if (IsNews(frame.kind)) {
    TANDEM_RETURN_IF_ERROR(membership_.OnFrame(from, frame));
    OnNews();
    return absl::OkStatus();
  }
  if (frame.kind == Kind::kShutdown) {
    if (frame.detail != 0) membership_.OnQuiescent();
    // The error closes the link, and OnClosed takes Cancelled to mean a
    // shutdown.
    return absl::CancelledError("the peer has shut down");
  }
  // Import the references before anything can discard the message. Its sender
  // has accounted for them, and only an imported reference is ever released.
  Message message = {std::move(frame.body), std::move(frame.blobs)};
  for (const ReferenceEntry& entry : frame.references) {
    TANDEM_ASSIGN_OR_RETURN(
        message.references.emplace_back(),
        reference_counter_.Import(entry, from, weak_from_this()));
  }
  if (frame.unallocated_bytes > 0) {
    FailUnallocated(from, frame);
  } else {
    Deliver(from, frame.kind, frame.id, frame.detail, std::move(message),
            frame.credit);
  }
  return absl::OkStatus();
}

void AgentImpl::FailUnallocated(int from, const Frame& frame) {
  ReturnCredit(from, frame.credit);
  const bool is_request = frame.kind == Kind::kRequest;
  const absl::Status error = ResourceExhausted(
      "%s is out of memory: it cannot allocate %d bytes for the %s%s",
      names_[rank_], frame.unallocated_bytes, is_request ? "request" : "reply",
      DescribeMemoryLimits());
  if (!is_request) return Complete(frame.id, error);
  if (frame.id != 0) {
    SendMessage(from, Kind::kError, frame.id, 0,
                {EncodeStatus(error, max_message_bytes_)});
  }
}

void AgentImpl::ReturnCredit(int from, Credit credit) {
  if (credit.bytes == 0) return;
  if (const uint64_t bytes = flow_control_.Free(from, credit); bytes > 0) {
    SendMessage(from, Kind::kCredit, 0, bytes, {}, {credit.window});
  }
}

void AgentImpl::Deliver(int from, Kind kind, uint64_t id, uint64_t detail,
                        Message message, Credit credit) {
  if (kind == Kind::kRequest) {
    return AcceptRequest(from, id, detail, std::move(message), credit);
  }
  if (kind == Kind::kReply) {
    Complete(id, std::move(message));
    return ReturnCredit(from, credit);
  }
  if (kind == Kind::kCredit) {
    // Wait for half of the window, since the requests that do not fit in it are
    // held again.
    const bool is_half_free = flow_control_.Refund(from, credit.window, detail);
    if (is_half_free && credit.window == kReplyWindow) {
      DispatchHeldRequests(from);
    }
    return;
  }
  if (kind == Kind::kCancel) return StopRequests(from, id);
  // The only kind left is kError.
  const absl::Status error = DecodeStatus(message.body);
  Complete(id,
           error.ok() ? DataLoss("the error in the reply is damaged") : error);
}

void AgentImpl::OnClosed(int peer, const absl::Status& cause) {
  const bool is_orderly = membership_.is_quiescent();
  // `why` is Cancelled after a kShutdown frame, Unavailable after a hang-up,
  // and anything else if a worker closed the link, as for a damaged frame.
  const absl::Status why = membership_.OnLinkEnded(peer, cause);
  const std::string what =
      absl::IsCancelled(why) ? "has shut down"
      : absl::IsUnavailable(why)
          ? "died, or exited without shutting down"
          : absl::StrFormat("was cut off: %s", why.message());
  absl::Status loss = Blame(
      Unavailable("%s, %s, %s", names_[peer], members_[peer].Describe(), what),
      {peer});
  if (absl::IsResourceExhausted(why)) {
    loss =
        ResourceExhausted("%s ran out of memory, and closed its link to %s%s",
                          names_[rank_], names_[peer], DescribeMemoryLimits());
  }
  std::shared_ptr<const Extension> extension;
  {
    const MutexLock lock(mutex_);
    // A peer hangs up in answer to this worker's kShutdown, and is not to
    // blame.
    if (has_ended_) loss = Cancelled("this agent has shut down");
    peers_[peer].loss = loss;
    peers_[peer].had_orderly_shutdown = is_orderly;
    extension = extension_;
  }
  reference_counter_.OnLost(peer);
  flow_control_.Close(peer);
  FailCalls([peer](int to) { return to == peer; }, loss);
  StopRequests(peer, std::nullopt);
  DispatchHeldRequests(peer);
  if (extension != nullptr) {
    callbacks_.Execute([=] { extension->on_worker_lost(peer, loss); });
  }
  membership_.OnLossHandled(peer);
  changed_.NotifyAll();
}

void AgentImpl::OnRefused(int peer) {
  membership_.OnRefused(peer);
  changed_.NotifyAll();
}

void AgentImpl::OnCannotConnect(int peer, const absl::Status& error) {
  // The requests stay queued, since they hold credit and references.
  FailCalls([peer](int to) { return to == peer; }, error,
            /*tells_callee=*/true);
  {
    const MutexLock lock(mutex_);
    connect_error_ = error;
  }
  changed_.NotifyAll();
}

void AgentImpl::OnConfirmed() {
  membership_.OnConfirmed();
  OnNews();
}

void AgentImpl::OnNews() {
  const std::vector<int> lost = membership_.TakeReportedLosses();
  if (!lost.empty()) reference_counter_.DropBorrowers(lost);
  changed_.NotifyAll();
}

}  // namespace tandem::c10d::rpc::internal
