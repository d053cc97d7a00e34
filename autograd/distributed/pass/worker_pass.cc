#include "tandem/autograd/distributed/pass/worker_pass.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "tandem/autograd/distributed/context/registry.h"
#include "tandem/autograd/distributed/pass/receive_node.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd::distributed {
namespace {

// Walks the graph from the nodes in `unvisited`, and returns the ReceiveNodes
// that it reaches. Skips the nodes in `visited`, and adds the others to it.
std::vector<const ReceiveNode*> FindReceiveNodes(
    std::vector<const engine::Node*> unvisited,
    absl::flat_hash_set<const engine::Node*>& visited) {
  std::vector<const ReceiveNode*> found;
  while (!unvisited.empty()) {
    const engine::Node* const node = unvisited.back();
    unvisited.pop_back();
    if (node == nullptr || !visited.insert(node).second) continue;
    for (const engine::Edge& edge : node->edges()) {
      unvisited.push_back(edge.node.get());
    }
    // A ReceiveNode has no edges, which spares most nodes the dynamic_cast.
    if (!node->edges().empty()) continue;
    if (const auto* const received = dynamic_cast<const ReceiveNode*>(node)) {
      found.push_back(received);
    }
  }
  return found;
}

}  // namespace

absl::StatusOr<Ids> WorkerPass::AddRoots(std::vector<engine::Root> roots) {
  std::vector<const engine::Node*> unvisited;
  const MutexLock lock(mutex_);
  TANDEM_RETURN_IF_ERROR(status_);
  for (engine::Root& root : roots) {
    unvisited.push_back(root.edge.node.get());
    roots_.push_back(std::move(root));
  }
  Ids sends;
  for (const ReceiveNode* received :
       FindReceiveNodes(std::move(unvisited), reached_)) {
    if (received->context() != context_) {
      return FailedPrecondition(
          "the loss depends on a value that rank %d sent outside this context; "
          "enter the context first, or Detach it",
          CreatorRank(received->send()));
    }
    sends.push_back(received->send());
    unsent_gradients_.insert(received->send());
  }
  return sends;
}

absl::StatusOr<Ids> WorkerPass::Mark(const Ids& sends) {
  std::vector<engine::Root> roots;
  for (const Id send : sends) {
    TANDEM_ASSIGN_OR_RETURN(engine::Edge edge, context_->FindSend(send));
    const MutexLock lock(mutex_);
    AwaitedGradient& awaited = awaited_gradients_[send];
    awaited.edge = edge;
    roots.push_back(
        {.edge = std::move(edge), .later = awaited.promise.future()});
  }
  return AddRoots(std::move(roots));
}

void WorkerPass::Run(engine::Options options) {
  RunUnlessBegun(std::move(options));
  has_ended_.Wait().IgnoreError();
}

void WorkerPass::RunUnlessBegun(engine::Options options) {
  std::vector<engine::Root> roots;
  {
    const MutexLock lock(mutex_);
    if (std::exchange(has_begun_, true)) return;
    roots.swap(roots_);
  }
  const absl::Cleanup tell_waiters = [this] { ended_.Set(); };
  options.attachment = this;
  const auto pass = engine::Pass::Create(std::move(roots), std::move(options));
  if (!pass.ok()) return Fail(pass.status());
  // If this worker pass has failed already, the callback runs here at once.
  const std::stop_callback on_failure(failure_token(),
                                      [&] { (*pass)->Fail(status()); });
  const rpc::internal::BaggageScope entered(context_);
  if (const absl::Status outcome = (*pass)->Run().status(); !outcome.ok()) {
    Fail(outcome);
  }
}

Future<> WorkerPass::SendGradient(Id send,
                                  const std::optional<Tensor>& gradient) {
  Future<> delivery =
      ControlCall(context_->registry().client(), {}, CreatorRank(send),
                  kGradient, pass_id_, send, gradient);
  const MutexLock lock(mutex_);
  unsent_gradients_.erase(send);
  deliveries_.push_back(delivery);
  return delivery;
}

void WorkerPass::OnGradient(Id send, std::optional<Tensor> gradient) {
  decltype(awaited_gradients_)::node_type entry;
  {
    const MutexLock lock(mutex_);
    entry = awaited_gradients_.extract(send);
  }
  if (!entry) return;
  entry.mapped().promise.Set(
      gradient ? Variable::Constant(*std::move(gradient)).ToGradient()
               : nullptr);
}

void WorkerPass::Fail(const absl::Status& error) {
  {
    const MutexLock lock(mutex_);
    status_.Update(error);
  }
  failure_.request_stop();
  // Start the engine pass even though it fails at once, so that its leaves hear
  // of the failure. Otherwise data-parallel peers would wait for their
  // gradients.
  RunUnlessBegun({});
}

absl::Status WorkerPass::status() const {
  const MutexLock lock(mutex_);
  return status_;
}

bool WorkerPass::HoldsUpPass() const {
  if (has_ended_.IsReady()) return false;
  const MutexLock lock(mutex_);
  if (awaited_gradients_.empty() &&
      std::ranges::all_of(deliveries_, &Future<>::IsReady)) {
    return true;
  }
  std::vector<const engine::Node*> awaited_roots;
  awaited_roots.reserve(awaited_gradients_.size());
  for (const auto& [send, awaited] : awaited_gradients_) {
    awaited_roots.push_back(awaited.edge.node.get());
  }
  // No ReceiveNode that an awaited root reaches can have run. Any further
  // unsent gradient waits only for this worker.
  absl::flat_hash_set<const engine::Node*> visited;
  return unsent_gradients_.size() >
         FindReceiveNodes(std::move(awaited_roots), visited).size();
}

void WorkerPass::DependOn(int worker) {
  const MutexLock lock(mutex_);
  workers_.insert(worker);
}

std::set<int> WorkerPass::workers() const {
  const MutexLock lock(mutex_);
  return workers_;
}

absl::Status WorkerPass::Add(Leaf& leaf, const Tensor& gradient,
                             bool can_take) {
  TANDEM_ASSIGN_OR_RETURN(const std::shared_ptr<GradientSum> sum,
                          context_->SumFor(leaf));
  return sum->Add(leaf.op_context(), gradient, can_take);
}

}  // namespace tandem::autograd::distributed
