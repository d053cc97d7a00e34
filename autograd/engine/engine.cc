#include "tandem/autograd/engine/engine.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "tandem/core/status.h"

namespace tandem::autograd::engine {
namespace {

// A pass first flattens the graph into arrays, so that running it looks nothing
// up. The roots' edges keep every node alive meanwhile.
class LocalPass final : public Pass {
 public:
  explicit LocalPass(const BackwardOptions& options) : options_(options) {}

  void AddFinalCallback(FinalCallback callback) override {
    final_callbacks_.push_back(std::move(callback));
  }

  absl::Status Run(absl::Span<const Root> roots) {
    absl::Status status = CatchExceptions([&] { return RunNodes(roots); });
    if (running_ != nullptr) {
      status =
          Annotate(status, absl::StrFormat("backward of %s", running_->name()));
    }
    gradients_.clear();
    // By index, since a callback may add another.
    for (size_t i = 0; i < final_callbacks_.size();
         ++i) {  // NOLINT(modernize-loop-convert)
      FinalCallback callback = std::move(final_callbacks_[i]);
      status.Update(CatchExceptions([&] { return callback(status); }));
    }
    return status;
  }

 private:
  static constexpr size_t kNoTask = SIZE_MAX;

  struct Task {
    Node* node;
    size_t first_gradient;    // In gradients_: one for each result.
    size_t first_target = 0;  // In targets_: one for each edge.
    size_t awaited = 0;       // Edges into the node that have yet to deliver.
  };

  absl::Status RunNodes(absl::Span<const Root> roots) {
    TANDEM_RETURN_IF_ERROR(Flatten(roots));
    for (size_t i = 0; i < roots.size(); ++i) {
      TANDEM_RETURN_IF_ERROR(
          Deliver(targets_[i], roots[i].edge.result, roots[i].gradient));
    }
    while (!ready_sinks_.empty() || !ready_.empty()) {
      std::vector<size_t>& queue = ready_sinks_.empty() ? ready_ : ready_sinks_;
      const Task& task = tasks_[queue.back()];
      queue.pop_back();
      running_ = task.node;
      TANDEM_RETURN_IF_ERROR(RunTask(task));
    }
    running_ = nullptr;
    return absl::OkStatus();
  }

  absl::Status Flatten(absl::Span<const Root> roots) {
    absl::flat_hash_map<const Node*, size_t> shared_tasks;
    const auto follow = [&](const Edge& edge) -> absl::Status {
      Node* node = edge.node.get();
      if (node == nullptr) {
        targets_.push_back(kNoTask);
        return absl::OkStatus();
      }
      if (edge.result < 0 || edge.result >= node->num_results()) {
        return InvalidArgument("an edge leads to result %d of %s, which has %d",
                               edge.result, node->name(), node->num_results());
      }
      // A node that only this edge holds cannot be met again, so most nodes
      // skip the hash table.
      size_t index = tasks_.size();
      if (!node->IsUnique()) {
        index = shared_tasks.try_emplace(node, index).first->second;
      }
      if (index == tasks_.size()) {
        tasks_.push_back({node, gradients_.size()});
        gradients_.resize(gradients_.size() + node->num_results());
      }
      ++tasks_[index].awaited;
      targets_.push_back(index);
      return absl::OkStatus();
    };
    for (const Root& root : roots) TANDEM_RETURN_IF_ERROR(follow(root.edge));
    for (size_t i = 0; i < tasks_.size();
         ++i) {  // NOLINT(modernize-loop-convert): it grows.
      tasks_[i].first_target = targets_.size();
      for (const Edge& edge : tasks_[i].node->edges()) {
        TANDEM_RETURN_IF_ERROR(follow(edge));
      }
    }
    return absl::OkStatus();
  }

  absl::Status RunTask(const Task& task) {
    Node& node = *task.node;
    const absl::Span<const Edge> edges = node.edges();
    const absl::Span<Ref<Gradient>> results(
        gradients_.data() + task.first_gradient, node.num_results());
    absl::InlinedVector<Ref<Gradient>, 4> operands(edges.size());
    if (std::any_of(results.begin(), results.end(), [](const auto& gradient) {
          return static_cast<bool>(gradient);
        })) {
      TANDEM_RETURN_IF_ERROR(
          node.Apply(*this, results, absl::MakeSpan(operands)));
      std::fill(results.begin(), results.end(), nullptr);
    }
    if (!options_.keep_graph) node.ReleaseSaved();
    for (size_t i = 0; i < edges.size(); ++i) {
      TANDEM_RETURN_IF_ERROR(Deliver(targets_[task.first_target + i],
                                     edges[i].result, std::move(operands[i])));
    }
    return absl::OkStatus();
  }

  absl::Status Deliver(size_t index, int result, Ref<Gradient> gradient) {
    if (index == kNoTask) return absl::OkStatus();
    Task& task = tasks_[index];
    Ref<Gradient>& total = gradients_[task.first_gradient + result];
    if (!total) {
      total = std::move(gradient);
    } else if (gradient) {
      TANDEM_ASSIGN_OR_RETURN(total, total->Plus(*gradient));
    }
    if (--task.awaited == 0) {
      (task.node->edges().empty() ? ready_sinks_ : ready_).push_back(index);
    }
    return absl::OkStatus();
  }

  const BackwardOptions options_;
  std::vector<Task> tasks_;
  std::vector<size_t>
      targets_;  // The task of each root, and then of each edge.
  std::vector<Ref<Gradient>> gradients_;
  std::vector<size_t> ready_;  // Stacks: the newest gradient is still in cache.
  std::vector<size_t> ready_sinks_;
  const Node* running_ = nullptr;
  std::vector<FinalCallback> final_callbacks_;
};

}  // namespace

absl::Status RunBackward(absl::Span<const Root> roots,
                         const BackwardOptions& options) {
  // The copy holds the graph, whatever a node does to the caller's handles.
  const absl::InlinedVector<Root, 1> held(roots.begin(), roots.end());
  return LocalPass(options).Run(held);
}

}  // namespace tandem::autograd::engine
