#include "tandem/autograd/distributed/context/registry.h"

#include <algorithm>
#include <optional>
#include <string>

#include "tandem/autograd/scopes.h"

namespace tandem::autograd::distributed {
namespace {

absl::Status Released() { return Cancelled("the context has been released"); }

}  // namespace

absl::StatusOr<std::shared_ptr<Registry>> Registry::Create(
    rpc::Agent& agent, absl::Duration lease) {
  auto self = std::make_shared<Registry>(agent);
  TANDEM_RETURN_IF_ERROR(agent.router().Extend(
      {.find = [self](Id context) { return self->Meet(context); },
       .on_lost =
           [self](int worker, const absl::Status& how) {
             self->OnLost(worker, how, /*is_gone=*/true);
           },
       .for_reply =
           [](std::shared_ptr<rpc::Baggage> own) {
             return internal::mode.records ? std::move(own)
                                           : std::make_shared<NoHistory>();
           }}));
  TANDEM_RETURN_IF_ERROR(self->Serve(agent));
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

absl::Status Registry::Serve(rpc::Agent& agent) {
  absl::Status status;
  // None may wait behind the user's handlers, which may be waiting for a pass.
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
      state->NoteAbort(pass, why);
    }
    self->FailParts([&](const WorkerPass& part) { return part.pass() == pass; },
                    why);
  });
  // A part that is missing has failed. That is its error to report, and a
  // second one from here could overtake it.
  add(kGradient, [self](Id pass, Id send, std::optional<Tensor> gradient) {
    if (const auto part = self->FindPart(pass)) {
      part->OnGradient(send, std::move(gradient));
    }
  });
  return status;
}

std::shared_ptr<ContextState> Registry::NewContext() {
  auto state = std::make_shared<ContextState>(NewId(), shared_from_this());
  if (!client_.router().is_serving()) {
    state->End(FailedPrecondition(
        "the context's agent has not been started, or has shut down"));
    return state;
  }
  const MutexLock lock(mutex_);
  contexts_[state->id()].state = state;
  return state;
}

std::shared_ptr<ContextState> Registry::Meet(Id context) {
  const int owner = MakerOf(context);
  std::shared_ptr<ContextState> state;
  {
    const MutexLock lock(mutex_);
    if (const auto found = contexts_.find(context); found != contexts_.end()) {
      return found->second.state;
    }
    state = std::make_shared<ContextState>(context, shared_from_this());
    if (owner != client_.rank()) contexts_[context].state = state;
  }
  // After the listing, so that the owner's loss shows either here or in OnLost.
  const absl::Status joined = owner != client_.rank()
                                  ? Tell(client_, owner, kJoin, context)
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
  Tell(client_, worker, kRelease, context).IgnoreError();
}

void Registry::Release(Id context) {
  decltype(contexts_)::node_type entry;
  {
    const MutexLock lock(mutex_);
    entry = contexts_.extract(context);
  }
  if (!entry) return;
  const auto& [state, joined] = entry.mapped();
  state->End(Released());
  FailParts(
      [&](const WorkerPass& part) { return part.context()->id() == context; },
      Released());
  for (const int worker : joined) {
    Tell(client_, worker, kRelease, context).IgnoreError();
  }
  freed_.NotifyAll();
}

size_t Registry::num_contexts() const {
  const MutexLock lock(mutex_);
  return std::ranges::count_if(contexts_, [](const auto& entry) {
    return entry.second.state->status().ok();
  });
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
  FailParts(
      [&](const WorkerPass& part) { return part.workers().contains(worker); },
      how);
  std::vector<std::shared_ptr<ContextState>> owned;
  {
    const MutexLock lock(mutex_);
    for (const auto& [id, entry] : contexts_) {
      if (is_self || MakerOf(id) == worker) owned.push_back(entry.state);
    }
  }
  for (const std::shared_ptr<ContextState>& state : owned) {
    state->End(Annotate(how, "the context has been freed"));
    FailParts([&](const WorkerPass& part) { return part.context() == state; },
              how);
    if (is_gone) Release(state->id());
  }
  freed_.NotifyAll();
}

std::set<int> Registry::WatchedWorkers() const {
  std::set<int> workers;
  const MutexLock lock(mutex_);
  for (const auto& [id, entry] : contexts_) {
    if (entry.state->status().ok()) workers.insert(MakerOf(id));
  }
  for (const auto& [pass, part] : parts_) workers.merge(part->workers());
  return workers;
}

std::shared_ptr<WorkerPass> Registry::OpenPart(
    Id pass, const std::shared_ptr<ContextState>& context) {
  const MutexLock lock(mutex_);
  std::shared_ptr<WorkerPass>& part = parts_[pass];
  if (part == nullptr) part = std::make_shared<WorkerPass>(pass, context);
  return part;
}

void Registry::ClosePart(Id pass) {
  decltype(parts_)::node_type entry;  // Freed after the lock.
  const MutexLock lock(mutex_);
  entry = parts_.extract(pass);
}

std::shared_ptr<WorkerPass> Registry::FindPart(Id pass) const {
  const MutexLock lock(mutex_);
  const auto found = parts_.find(pass);
  return found != parts_.end() ? found->second : nullptr;
}

void Registry::FailParts(absl::FunctionRef<bool(const WorkerPass&)> is_affected,
                         const absl::Status& error) {
  std::vector<std::shared_ptr<WorkerPass>> affected;
  {
    const MutexLock lock(mutex_);
    for (const auto& [pass, part] : parts_) {
      if (is_affected(*part)) affected.push_back(part);
    }
  }
  for (const std::shared_ptr<WorkerPass>& part : affected) {
    part->Fail(error);
    ClosePart(part->pass());
  }
}

std::shared_ptr<ContextState> Registry::FindContext(Id context) const {
  const MutexLock lock(mutex_);
  const auto found = contexts_.find(context);
  return found != contexts_.end() ? found->second.state : nullptr;
}

absl::StatusOr<Ids> Registry::OnMark(Id context, Id pass, const Ids& sends) {
  const std::shared_ptr<ContextState> state = FindContext(context);
  if (state == nullptr) return Released();
  // Opened first, so that an abort or the context's end shows either here or in
  // FailParts.
  const std::shared_ptr<WorkerPass> part = OpenPart(pass, state);
  absl::StatusOr<Ids> reached = part->Mark(sends);
  if (absl::Status aborted = state->AbortOf(pass); !aborted.ok()) {
    reached = std::move(aborted);
  }
  if (!reached.ok()) {
    part->Fail(reached.status());
    ClosePart(pass);
  }
  return reached;
}

absl::Status Registry::OnRun(Id pass, engine::Options options) {
  const std::shared_ptr<WorkerPass> part = FindPart(pass);
  if (part == nullptr) {
    return Cancelled("the pass or its context has ended here");
  }
  part->Run(std::move(options));
  ClosePart(pass);
  return part->status();
}

}  // namespace tandem::autograd::distributed
