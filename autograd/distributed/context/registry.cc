#include "tandem/autograd/distributed/context/registry.h"

#include <optional>
#include <string>

#include "tandem/autograd/scopes.h"

namespace tandem::autograd::distributed {
namespace {

// Returns the error for the use of a context after its release.
absl::Status Released() { return Cancelled("the context has been released"); }

}  // namespace

absl::StatusOr<std::shared_ptr<Registry>> Registry::Create(
    rpc::Agent& agent, absl::Duration lease) {
  std::shared_ptr<Registry> self(new Registry(agent), DeleteUnlessInherited());
  TANDEM_RETURN_IF_ERROR(
      rpc::internal::ClientAccess::AgentOf(agent).SetExtension(
          {.find_baggage =
               [self](Id context) { return self->FindOrJoinContext(context); },
           .on_worker_lost =
               [self](int worker, const absl::Status& how) {
                 self->OnLost(worker, how, /*is_gone=*/true);
               },
           .baggage_for_reply =
               [](std::shared_ptr<rpc::internal::Baggage> own) {
                 return internal::mode.records
                            ? std::move(own)
                            : std::make_shared<NoGradBaggage>();
               }}));
  TANDEM_RETURN_IF_ERROR(self->RegisterHandlers(agent));
  // The registry owns the watchdog, whose callbacks must not keep it alive.
  const std::weak_ptr<Registry> weak = self;
  TANDEM_RETURN_IF_ERROR(self->watchdog_.Start(
      agent, lease,
      {.watched =
           [weak] {
             const auto alive = weak.lock();
             return alive ? alive->WatchedWorkers() : std::set<int>();
           },
       .on_silent =
           [weak](int worker, const absl::Status& silence) {
             if (const auto alive = weak.lock()) {
               alive->OnLost(worker, silence, /*is_gone=*/false);
             }
           }}));
  return self;
}

absl::Status Registry::RegisterHandlers(rpc::Agent& agent) {
  absl::Status status;
  // All are urgent: they must not queue behind the user's handlers, which may
  // be waiting for a pass.
  const auto add = [&](std::string_view name, auto handler) {
    status.Update(
        agent.Register(name, std::move(handler), {.is_urgent = true}));
  };
  const std::shared_ptr<Registry> self = shared_from_this();
  add(kPing, [] {});
  add(kJoin, [self](const rpc::Request& request, Id context) {
    self->OnJoin(context, request.caller);
  });
  add(kRelease, [self](Id context) { self->Release(context); });
  add(kMark, [self](Id context, Id pass, const Ids& sends) {
    return self->OnMark(context, pass, sends);
  });
  add(kRun, [self](Id pass, bool keep_graph, bool check_nan) {
    return self->OnRun(pass,
                       {.keep_graph = keep_graph, .check_nan = check_nan});
  });
  add(kAbort, [self](Id context, Id pass, const std::string& error) {
    const absl::Status why = c10d::DecodeStatus(error);
    if (const auto state = self->FindContext(context)) {
      state->RecordAbort(pass, why);
    }
    self->FailWorkerPass(pass, why);
  });
  add(kHoldsUp, [self](Id pass) {
    const auto worker_pass = self->FindWorkerPass(pass);
    return worker_pass != nullptr && worker_pass->HoldsUpPass();
  });
  // If the worker pass is missing, it has failed and reports its own error.
  // Drop the gradient silently, since an error from here could reach the leader
  // first.
  add(kGradient, [self](Id pass, Id send, std::optional<Tensor> gradient) {
    if (const auto worker_pass = self->FindWorkerPass(pass)) {
      worker_pass->OnGradient(send, std::move(gradient));
    }
  });
  return status;
}

std::shared_ptr<ContextState> Registry::NewContext() {
  auto state = std::make_shared<ContextState>(NewId(), shared_from_this());
  if (stamp_.inherited()) {
    state->End(CheckNotInherited());
    return state;
  }
  if (!rpc::internal::ClientAccess::AgentOf(client_).is_serving()) {
    state->End(FailedPrecondition(
        "the context's agent has not been started, or has shut down"));
    return state;
  }
  const MutexLock lock(mutex_);
  contexts_[state->id()].state = state;
  return state;
}

std::shared_ptr<ContextState> Registry::FindOrJoinContext(Id context) {
  const int owner = CreatorRank(context);
  std::shared_ptr<ContextState> state;
  {
    const MutexLock lock(mutex_);
    if (const auto found = contexts_.find(context); found != contexts_.end()) {
      return found->second.state;
    }
    state = std::make_shared<ContextState>(context, shared_from_this());
    if (owner != client_.rank()) contexts_[context].state = state;
  }
  // Join only after listing the context. If the owner is lost, either this send
  // fails or OnLost finds the context in the list.
  const absl::Status joined =
      owner != client_.rank() ? ControlNotify(client_, owner, kJoin, context)
                              : Released();
  if (!joined.ok()) {
    state->End(joined);
    Release(context);
  }
  return state;
}

void Registry::OnJoin(Id context, int worker) {
  {
    const MutexLock lock(mutex_);
    const auto found = contexts_.find(context);
    if (found != contexts_.end()) return found->second.joined.push_back(worker);
  }
  ControlNotify(client_, worker, kRelease, context).IgnoreError();
}

void Registry::Release(Id context) {
  if (stamp_.inherited()) return;
  decltype(contexts_)::node_type entry;
  {
    const MutexLock lock(mutex_);
    entry = contexts_.extract(context);
    if (!entry) return;
    if (entry.mapped().is_orphaned) --num_orphaned_;
  }
  entry.mapped().state->End(Released());
  FailWorkerPassesOf(context, Released());
  for (const int worker : entry.mapped().joined) {
    ControlNotify(client_, worker, kRelease, context).IgnoreError();
  }
  freed_.NotifyAll();
}

size_t Registry::num_contexts() const {
  if (stamp_.inherited()) return 0;
  const MutexLock lock(mutex_);
  return contexts_.size() - num_orphaned_;
}

bool Registry::AwaitNoContexts(Deadline deadline) {
  while (true) {
    const c10d::EventCount::Ticket ticket = freed_.PrepareWait();
    if (num_contexts() == 0) return true;
    if (deadline.Expired()) return false;
    freed_.Wait(ticket, deadline);
  }
}

void Registry::OnLost(int worker, const absl::Status& how, bool is_gone) {
  const bool is_self = worker == client_.rank();
  Ids dependent;
  {
    const MutexLock lock(mutex_);
    for (const auto& [pass, worker_pass] : worker_passes_) {
      if (worker_pass->workers().contains(worker)) dependent.push_back(pass);
    }
  }
  for (const Id pass : dependent) FailWorkerPass(pass, how);
  std::vector<std::shared_ptr<ContextState>> owned;
  {
    const MutexLock lock(mutex_);
    for (const auto& [id, entry] : contexts_) {
      if (is_self || CreatorRank(id) == worker) owned.push_back(entry.state);
    }
  }
  for (const std::shared_ptr<ContextState>& state : owned) {
    state->End(Annotate(how, "the context has been freed"));
    MarkOrphaned(state->id());
    FailWorkerPassesOf(state->id(), how);
    if (is_gone) Release(state->id());
  }
  freed_.NotifyAll();
}

void Registry::MarkOrphaned(Id context) {
  const MutexLock lock(mutex_);
  const auto found = contexts_.find(context);
  if (found != contexts_.end() &&
      !std::exchange(found->second.is_orphaned, true)) {
    ++num_orphaned_;
  }
}

std::set<int> Registry::WatchedWorkers() const {
  std::set<int> workers;
  const MutexLock lock(mutex_);
  for (const auto& [id, entry] : contexts_) {
    if (entry.state->status().ok()) workers.insert(CreatorRank(id));
  }
  for (const auto& [pass, worker_pass] : worker_passes_) {
    workers.merge(worker_pass->workers());
  }
  return workers;
}

std::shared_ptr<WorkerPass> Registry::OpenWorkerPass(
    Id pass, const std::shared_ptr<ContextState>& context) {
  const MutexLock lock(mutex_);
  std::shared_ptr<WorkerPass>& worker_pass = worker_passes_[pass];
  if (worker_pass == nullptr) {
    worker_pass = std::make_shared<WorkerPass>(pass, context);
    passes_by_context_.emplace(context->id(), pass);
  }
  return worker_pass;
}

void Registry::CloseWorkerPass(Id pass) {
  // Destroyed after the lock is released.
  decltype(worker_passes_)::node_type entry;
  const MutexLock lock(mutex_);
  entry = worker_passes_.extract(pass);
  if (entry) passes_by_context_.erase({entry.mapped()->context()->id(), pass});
}

std::shared_ptr<WorkerPass> Registry::FindWorkerPass(Id pass) const {
  const MutexLock lock(mutex_);
  const auto found = worker_passes_.find(pass);
  return found != worker_passes_.end() ? found->second : nullptr;
}

void Registry::FailWorkerPass(Id pass, const absl::Status& error) {
  if (const std::shared_ptr<WorkerPass> worker_pass = FindWorkerPass(pass)) {
    worker_pass->Fail(error);
    CloseWorkerPass(pass);
  }
}

void Registry::FailWorkerPassesOf(Id context, const absl::Status& error) {
  Ids passes;
  {
    const MutexLock lock(mutex_);
    for (auto each = passes_by_context_.lower_bound({context, 0});
         each != passes_by_context_.end() && each->first == context; ++each) {
      passes.push_back(each->second);
    }
  }
  for (const Id pass : passes) FailWorkerPass(pass, error);
}

std::shared_ptr<ContextState> Registry::FindContext(Id context) const {
  const MutexLock lock(mutex_);
  const auto found = contexts_.find(context);
  return found != contexts_.end() ? found->second.state : nullptr;
}

absl::StatusOr<Ids> Registry::OnMark(Id context, Id pass, const Ids& sends) {
  const std::shared_ptr<ContextState> state = FindContext(context);
  if (state == nullptr) return Released();
  // Open the worker pass before checking for an abort or the context's end.
  // Either the checks below see that event, or its handler finds the pass and
  // fails it.
  const std::shared_ptr<WorkerPass> worker_pass = OpenWorkerPass(pass, state);
  absl::StatusOr<Ids> reached = worker_pass->Mark(sends);
  if (absl::Status aborted = state->AbortOf(pass); !aborted.ok()) {
    reached = std::move(aborted);
  }
  if (!reached.ok()) {
    worker_pass->Fail(reached.status());
    CloseWorkerPass(pass);
  }
  return reached;
}

absl::Status Registry::OnRun(Id pass, engine::Options options) {
  const std::shared_ptr<WorkerPass> worker_pass = FindWorkerPass(pass);
  if (worker_pass == nullptr) {
    return Cancelled("the pass or its context has ended here");
  }
  worker_pass->Run(std::move(options));
  CloseWorkerPass(pass);
  return worker_pass->status();
}

}  // namespace tandem::autograd::distributed
