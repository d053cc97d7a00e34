#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_REGISTRY_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_REGISTRY_H_

#include <atomic>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "tandem/autograd/distributed/context/context_state.h"
#include "tandem/autograd/distributed/context/watchdog.h"
#include "tandem/autograd/distributed/pass/worker_pass.h"
#include "tandem/c10d/event_count.h"
#include "tandem/c10d/rpc/agent.h"

namespace tandem::autograd::distributed {

// The contexts and passes that one worker has a share in, and when they end.
//
// A worker that meets a context joins it at its owner. The owner releases it at
// all who have joined, and at once at one who joins too late. So no chain of
// nested calls has to be followed, or to be intact.
//
// Thread-safe. What it lists refers back to it, until the agent shuts down.
class Registry : public std::enable_shared_from_this<Registry> {
 public:
  static absl::StatusOr<std::shared_ptr<Registry>> Create(rpc::Agent& agent,
                                                          absl::Duration lease);

  explicit Registry(rpc::Client client) : client_(std::move(client)) {}

  const rpc::Client& client() const { return client_; }
  Id NewId() { return MakeId(client_.rank(), ++last_serial_); }

  std::shared_ptr<ContextState> NewContext();
  void Release(Id context);
  size_t num_contexts() const;
  bool AwaitNoContexts(Deadline deadline);

  // Finds or makes it. It is failed when its context ends.
  std::shared_ptr<WorkerPass> OpenPart(
      Id pass, const std::shared_ptr<ContextState>& context);
  void ClosePart(Id pass);

 private:
  struct Entry {
    // One whose lease has expired stays listed, empty, until it is released.
    // Its owner must not find a new one in its place, with the gradients
    // missing.
    std::shared_ptr<ContextState> state;
    std::vector<int> joined;  // On the owner.
  };

  absl::Status Serve(rpc::Agent& agent);
  std::shared_ptr<ContextState> Meet(Id context);
  void OnJoin(Id context, int worker);
  absl::StatusOr<Ids> OnMark(Id context, Id pass, const Ids& sends);
  absl::Status OnRun(Id pass, engine::Options options);

  // A worker that is gone will not release its contexts; a silent one may.
  void OnLost(int worker, const absl::Status& how, bool is_gone);
  std::set<int> WatchedWorkers() const;

  std::shared_ptr<ContextState> FindContext(Id context) const;
  std::shared_ptr<WorkerPass> FindPart(Id pass) const;
  void FailParts(absl::FunctionRef<bool(const WorkerPass&)> is_affected,
                 const absl::Status& error);

  const rpc::Client client_;
  std::atomic<uint64_t> last_serial_ = 0;
  c10d::EventCount freed_;

  mutable Mutex mutex_;
  absl::flat_hash_map<Id, Entry> contexts_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<Id, std::shared_ptr<WorkerPass>> parts_
      ABSL_GUARDED_BY(mutex_);

  Watchdog watchdog_;
};

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_REGISTRY_H_
