#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_PASS_WORKER_PASS_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_PASS_WORKER_PASS_H_

#include <memory>
#include <optional>
#include <set>
#include <stop_token>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "tandem/autograd/distributed/context/context_state.h"

namespace tandem::autograd::distributed {

// One worker's part of one pass.
//
// It first collects its roots: the sends that the loss reaches. Then it is an
// ordinary pass of the engine, which gets those roots' gradients from outside.
//
// Thread-safe.
class WorkerPass final : public GradientSink {
 public:
  WorkerPass(Id pass, std::shared_ptr<ContextState> context)
      : pass_(pass), context_(std::move(context)) {}

  Id pass() const { return pass_; }
  const std::shared_ptr<ContextState>& context() const { return context_; }

  // Each returns the sends of the received values that it newly reaches.
  absl::StatusOr<Ids> AddRoots(std::vector<engine::Root> roots);
  absl::StatusOr<Ids> Mark(const Ids& sends);

  // Runs it on the calling thread, or waits for the one that has failed it.
  void Run(engine::Options options);

  // Hands the gradient of a received value to the part that made the send.
  Future<> Return(Id send, const std::optional<Tensor>& gradient) const;
  void OnGradient(Id send, std::optional<Tensor> gradient);

  // The first error counts. It stops the pass, and then what has the token.
  void Fail(const absl::Status& error);
  absl::Status status() const;
  std::stop_token failed() const { return failure_.get_token(); }

  // The workers without which it cannot end.
  void DependOn(int worker);
  std::set<int> workers() const;

  absl::Status Add(Leaf& leaf, const Tensor& gradient, bool can_take) override;

 private:
  void RunUnlessBegun(engine::Options options);

  const Id pass_;
  const std::shared_ptr<ContextState> context_;
  std::stop_source failure_;
  Promise<> ended_;
  const Future<> has_ended_ = ended_.future();

  mutable Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  bool has_begun_ ABSL_GUARDED_BY(mutex_) = false;
  std::set<int> workers_ ABSL_GUARDED_BY(mutex_) = {MakerOf(pass_)};
  std::vector<engine::Root> roots_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<const engine::Node*> reached_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<Id, Promise<Ref<engine::Gradient>>> awaited_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_PASS_WORKER_PASS_H_
