// How messages come and go.

#include "tandem/c10d/rpc/agent/agent_impl.h"

#include "tandem/allocator/caching_allocator.h"

namespace tandem::c10d::rpc::internal {
namespace {

thread_local bool is_in_task = false;

}  // namespace

absl::StatusOr<std::shared_ptr<AgentImpl>> AgentImpl::Create(
    Mesh mesh, const AgentOptions& options) {
  TANDEM_ASSIGN_OR_RETURN(const Allocator heap,
                          allocator::CachingAllocator::Create(Device::Cpu()));
  auto board = std::make_shared<AgentImpl>(mesh, options, heap);
  TANDEM_RETURN_IF_ERROR(board->Register(kFetch, Fetch, {.is_urgent = true}));
  TANDEM_RETURN_IF_ERROR(
      board->network_.Start(mesh, heap, *board, board->callbacks_));
  return board;
}

AgentImpl::AgentImpl(const Mesh& mesh, const AgentOptions& options,
                     Allocator heap)
    : rank_(mesh.rank),
      names_(mesh.names),
      members_(mesh.members),
      max_message_bytes_(mesh.max_message_bytes),
      call_timeout_(options.timeout),
      heap_(std::move(heap)),
      references_(rank_, static_cast<int>(names_.size()), network_),
      peers_(names_.size()),
      handler_pool_(options.threads) {}

void AgentImpl::Callbacks::Execute(Task task) {
  {
    const MutexLock lock(board_.mutex_);
    ++board_.completing_;
  }
  threads_.Execute(
      [board = board_.shared_from_this(), task = std::move(task)]() mutable {
        is_in_task = true;
        tandem::internal::RunIgnoringExceptions(std::move(task));
        is_in_task = false;
        const MutexLock lock(board->mutex_);
        if (--board->completing_ == 0) board->changed_.NotifyAll();
      });
}

bool AgentImpl::Callbacks::IsInTask() { return is_in_task; }

absl::Status AgentImpl::Extend(Extension extension) {
  const MutexLock lock(mutex_);
  if (extension_ != nullptr || is_started_) {
    return FailedPrecondition(
        "the agent has been started, or has that extension already");
  }
  extension_ = std::make_shared<Extension>(std::move(extension));
  return absl::OkStatus();
}

absl::StatusOr<Message> AgentImpl::Compose(int to, bool is_reply,
                                           std::shared_ptr<Baggage> baggage,
                                           Fill fill) {
  BlobAllocator* const outlet =
      to == rank_ ? static_cast<BlobAllocator*>(this) : network_.link(to);
  Writer writer(outlet, to, max_message_bytes_, is_reply, std::move(baggage));
  writer.Fail(CatchExceptions([&] {
    fill(writer);
    return absl::OkStatus();
  }));
  TANDEM_ASSIGN_OR_RETURN(Message message, std::move(writer).Finish());
  for (const std::shared_ptr<Hold>& hold : message.references) {
    if (hold->router.lock().get() != this) {
      return InvalidArgument("a Remote belongs to another agent");
    }
  }
  return message;
}

void AgentImpl::Post(int to, Kind kind, uint64_t id, uint64_t detail,
                     Message message) {
  if (to == rank_) return Deliver(to, kind, id, detail, std::move(message));
  Frame frame = {kind, id, detail, std::move(message.body)};
  frame.blobs = std::move(message.blobs);
  for (const std::shared_ptr<Hold>& hold : message.references) {
    frame.references.push_back(references_.Export(hold, to));
  }
  network_.link(to)->Send(std::move(frame));
}

absl::Status AgentImpl::OnFrame(int from, Frame frame) {
  if (frame.kind >= Kind::kAcquire && frame.kind <= Kind::kGone) {
    return references_.OnFrame(from, frame);
  }
  if (frame.kind == Kind::kGoodbye) {
    {
      const MutexLock lock(mutex_);
      peers_[from].left_in_order = frame.detail != 0;
    }
    return absl::CancelledError("goodbye");
  }
  // Whatever becomes of the message, its references are now held, and so let go
  // of.
  Message message = {std::move(frame.body), std::move(frame.blobs)};
  for (const ReferenceEntry& entry : frame.references) {
    TANDEM_ASSIGN_OR_RETURN(message.references.emplace_back(),
                            references_.Import(entry, from, weak_from_this()));
  }
  Deliver(from, frame.kind, frame.id, frame.detail, std::move(message));
  return absl::OkStatus();
}

void AgentImpl::Deliver(int from, Kind kind, uint64_t id, uint64_t detail,
                        Message message) {
  if (kind == Kind::kRequest) {
    return Admit(from, id, detail, std::move(message));
  }
  if (kind == Kind::kReply) return Complete(id, std::move(message));
  if (kind == Kind::kCancel) return StopRequests(from, id);
  if (kind == Kind::kError) {
    const absl::Status error = DecodeStatus(message.body);
    return Complete(id, error.ok() ? DataLoss("its error is damaged") : error);
  }
  const MutexLock lock(mutex_);
  peers_[from].waves.push_back(detail != 0);
  changed_.NotifyAll();
}

void AgentImpl::OnClosed(int peer, const absl::Status& why) {
  const std::string what =
      absl::IsCancelled(why) ? "has shut down"
      : absl::IsUnavailable(why)
          ? "died, or exited without shutting down"
          : absl::StrFormat("was cut off, since %s", why.message());
  absl::Status loss = Blame(
      Unavailable("%s, %s, %s", names_[peer], members_[peer].Describe(), what),
      {peer});
  std::shared_ptr<const Extension> extension;
  {
    const MutexLock lock(mutex_);
    // It hangs up in answer to a goodbye, which is no fault of its own.
    if (has_ended_) loss = Cancelled("this agent has shut down");
    peers_[peer].loss = loss;
    extension = extension_;
  }
  references_.OnLost(peer);
  FailCalls([peer](int to) { return to == peer; }, loss);
  StopRequests(peer, std::nullopt);
  if (extension != nullptr) {
    callbacks_.Execute([=] { extension->on_lost(peer, loss); });
  }
  changed_.NotifyAll();
}

}  // namespace tandem::c10d::rpc::internal
