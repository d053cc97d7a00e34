#include "tandem/autograd/distributed/pass/worker_pass.h"

#include "absl/cleanup/cleanup.h"
#include "tandem/autograd/distributed/context/registry.h"
#include "tandem/autograd/distributed/pass/receive_node.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd::distributed {

absl::StatusOr<Ids> WorkerPass::AddRoots(std::vector<engine::Root> roots) {
  std::vector<const engine::Node*> unvisited;
  const MutexLock lock(mutex_);
  TANDEM_RETURN_IF_ERROR(status_);
  for (engine::Root& root : roots) {
    unvisited.push_back(root.edge.node.get());
    roots_.push_back(std::move(root));
  }
  Ids sends;
  while (!unvisited.empty()) {
    const engine::Node* const node = unvisited.back();
    unvisited.pop_back();
    if (node == nullptr || !reached_.insert(node).second) continue;
    for (const engine::Edge& edge : node->edges()) {
      unvisited.push_back(edge.node.get());
    }
    // A ReceiveNode has no edges, which spares most nodes the dynamic_cast.
    const auto* const received = node->edges().empty()
                                     ? dynamic_cast<const ReceiveNode*>(node)
                                     : nullptr;
    if (received == nullptr) continue;
    if (received->context() != context_) {
      return FailedPrecondition(
          "the loss depends on a value that rank %d sent outside this context; "
          "enter the context first, or Detach it",
          CreatorRank(received->send()));
    }
    sends.push_back(received->send());
  }
  return sends;
}

absl::StatusOr<Ids> WorkerPass::Mark(const Ids& sends) {
  std::vector<engine::Root> roots;
  for (const Id send : sends) {
    TANDEM_ASSIGN_OR_RETURN(engine::Edge edge, context_->FindSend(send));
    const MutexLock lock(mutex_);
    roots.push_back(
        {.edge = std::move(edge), .later = awaited_gradients_[send].future()});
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
                                  const std::optional<Tensor>& gradient) const {
  return ControlCall(context_->registry().client(), {}, CreatorRank(send),
                     kGradient, pass_id_, send, gradient);
}

void WorkerPass::OnGradient(Id send, std::optional<Tensor> gradient) {
  decltype(awaited_gradients_)::node_type entry;
  {
    const MutexLock lock(mutex_);
    entry = awaited_gradients_.extract(send);
  }
  if (!entry) return;
  entry.mapped().Set(gradient
                         ? Variable::Constant(*std::move(gradient)).ToGradient()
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
