#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_REGISTRY_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_REGISTRY_H_

#include <atomic>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "tandem/autograd/distributed/context/context_state.h"
#include "tandem/autograd/distributed/context/watchdog.h"
#include "tandem/autograd/distributed/pass/worker_pass.h"
#include "tandem/c10d/event_count.h"
#include "tandem/c10d/rpc/agent.h"
#include "tandem/core/fork/fork.h"

namespace tandem::autograd::distributed {

// The contexts and worker passes on one worker. It serves the control messages
// of wire/protocol.h, and decides when each context and pass ends.
//
// A context is freed on every worker as follows:
//
//   1. Its owner creates it with NewContext.
//   2. Any other worker first learns of it from a request that is in it. That
//      worker creates its own ContextState, and sends kJoin to the owner.
//   3. When the ScopedContext ends, the owner sends kRelease to every worker
//      that has joined. It answers a later kJoin with kRelease at once.
//
// So every worker hears directly from the owner, however deeply the calls were
// nested and even if a worker in between has died. If the owner dies, shuts
// down or is silent for a whole lease, each worker ends the context by itself.
// Ending a context fails its worker passes.
//
// Thread-safe. It is called by users' threads, the agent's I/O, handler and
// callback threads, and the watchdog. `mutex_` guards the tables, and is not
// held while sending or while ending a context or a pass. The listed contexts
// refer back to the registry; the agent's shutdown breaks that cycle by
// releasing them all.
class Registry : public std::enable_shared_from_this<Registry> {
 public:
  // Creates a registry, attaches it to `agent`, which must not have been
  // started, and starts the watchdog.
  static absl::StatusOr<std::shared_ptr<Registry>> Create(rpc::Agent& agent,
                                                          absl::Duration lease);

  explicit Registry(rpc::Client client) : client_(std::move(client)) {}

  const rpc::Client& client() const { return client_; }

  // Returns an error in a child made by fork, which has no contexts.
  absl::Status CheckNotInherited() const {
    return stamp_.Check("the context's agent");
  }

  // Returns a fresh id for a context, a pass or a send.
  Id NewId() { return MakeId(client_.rank(), ++last_serial_); }

  // Creates a context that this worker owns. If the agent is not serving, the
  // context has already ended with an error.
  std::shared_ptr<ContextState> NewContext();

  // Ends and forgets `context` on this worker, and cancels its passes. On the
  // owner, also sends kRelease to the workers that joined. Does nothing if the
  // context is not listed.
  void Release(Id context);

  // Returns the number of listed contexts that have not ended.
  size_t num_contexts() const;

  // Blocks until num_contexts() is zero. Returns false if `deadline` passes
  // first.
  bool AwaitNoContexts(Deadline deadline);

  // Returns this worker's share of `pass`, creating and listing it if need be.
  // While listed, it is failed if its context ends or a worker it needs is
  // lost.
  std::shared_ptr<WorkerPass> OpenWorkerPass(
      Id pass, const std::shared_ptr<ContextState>& context);

  // Removes the worker pass from the list. Later gradients for it are dropped.
  void CloseWorkerPass(Id pass);

 private:
  struct Entry {
    // If the owner's lease expires, the state is ended but stays listed until
    // it is released. An owner that resumes then gets an error, rather than a
    // new context that silently lacks the gradients.
    std::shared_ptr<ContextState> state;
    // The ranks that have sent kJoin. Empty except on the owner.
    std::vector<int> joined;
    // Whether the context has ended because its owner was lost or silent.
    bool is_orphaned = false;
  };

  // Registers a handler for each control message.
  absl::Status RegisterHandlers(rpc::Agent& agent);

  // Returns the state for a request that is in `context`. If the context is new
  // to this worker, creates the state and sends kJoin. The state has already
  // ended if the owner is lost, or is this worker and has released the context.
  // Usually runs on the I/O thread, so it must not block.
  std::shared_ptr<ContextState> FindOrJoinContext(Id context);

  // Handles kJoin on the owner: records `worker`, or sends it kRelease if the
  // context has been released already.
  void OnJoin(Id context, int worker);

  // Handles kMark: opens the worker pass and marks from `sends`. Fails and
  // closes it on an error, or if the pass has been aborted.
  absl::StatusOr<Ids> OnMark(Id context, Id pass, const Ids& sends);

  // Handles kRun: runs the worker pass to its end, closes it and returns its
  // status.
  absl::Status OnRun(Id pass, engine::Options options);

  // Fails the passes that depend on `worker` with `how`, and ends the contexts
  // that it owns, or all contexts if it is this worker. `is_gone` means that it
  // has died or shut down, so the contexts are also released. A worker that is
  // only silent may resume and release them itself.
  void OnLost(int worker, const absl::Status& how, bool is_gone);

  // Stops counting a listed context that OnLost has ended as live.
  void MarkOrphaned(Id context);

  // Returns the workers for the watchdog to ping: the owners of live contexts,
  // and the workers that open passes depend on.
  std::set<int> WatchedWorkers() const;

  // FindContext and FindWorkerPass return null if the id is not listed.
  std::shared_ptr<ContextState> FindContext(Id context) const;
  std::shared_ptr<WorkerPass> FindWorkerPass(Id pass) const;

  // Fails and closes the worker pass of `pass`, if it is listed.
  void FailWorkerPass(Id pass, const absl::Status& error);

  // Fails and closes every worker pass in `context`.
  void FailWorkerPassesOf(Id context, const absl::Status& error);

  const ForkStamp stamp_;
  const rpc::Client client_;
  std::atomic<uint64_t> last_serial_ = 0;
  c10d::EventCount freed_;  // Notified when a context ends.

  mutable Mutex mutex_;
  absl::flat_hash_map<Id, Entry> contexts_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<Id, std::shared_ptr<WorkerPass>> worker_passes_
      ABSL_GUARDED_BY(mutex_);

  // The context and the pass of each of `worker_passes_`.
  std::set<std::pair<Id, Id>> passes_by_context_ ABSL_GUARDED_BY(mutex_);

  // How many of `contexts_` are orphaned.
  size_t num_orphaned_ ABSL_GUARDED_BY(mutex_) = 0;

  Watchdog watchdog_;
};

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_REGISTRY_H_
