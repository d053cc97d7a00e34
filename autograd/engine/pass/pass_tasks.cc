// How a pass runs its nodes and moves gradients between them. With
// pass_lifetime.cc this implements LocalPass, which local_pass.h describes.

#include <algorithm>
#include <utility>

#include "tandem/autograd/engine/pass/local_pass.h"
#include "tandem/core/status.h"

namespace tandem::autograd::engine {
namespace {

// Prefixes an error with the name of the node in whose step it arose.
absl::Status AnnotateWithNode(const Node& node, absl::Status status) {
  if (status.ok()) return status;
  return Annotate(status, absl::StrFormat("backward of %s", node.name()));
}

bool HasAnyGradient(absl::Span<const Ref<Gradient>> gradients) {
  return std::ranges::any_of(gradients, &Ref<Gradient>::get);
}

}  // namespace

// Locks `task_state_mutex_` while in scope, unless the pass is single-threaded.
// No user code runs while one of these is held, so the pass cannot stop being
// single-threaded in the meantime.
class LocalPass::TaskStateLock {
 public:
  explicit TaskStateLock(LocalPass& pass) {
    if (!pass.is_single_threaded_) {
      lock_ = std::unique_lock(pass.task_state_mutex_);
    }
  }

 private:
  std::unique_lock<Mutex> lock_;
};

absl::Status LocalPass::DeliverRoots() {
  // Delivering the roots counts as one more task, so that the pass cannot
  // complete half-way through. The executor's queue counts as being drained
  // meanwhile, so that no second thread enters a single-threaded pass.
  unfinished_tasks_ = plan_.num_needed() + 1;
  queues_[0].is_draining = true;
  for (size_t i = 0; i < roots_.size(); ++i) {
    const auto deliver = [this, i](Ref<Gradient> gradient) {
      TANDEM_RETURN_IF_ERROR(
          CheckNan(gradient, options_.stream, "the gradient of root", i));
      return Deliver(plan_.TargetOfRoot(i), roots_[i].edge.result,
                     std::move(gradient), options_.stream);
    };
    if (!roots_[i].later) {
      TANDEM_RETURN_IF_ERROR(deliver(std::move(roots_[i].gradient)));
      continue;
    }
    EnterWhenFinal(*roots_[i].later,
                   [deliver](const absl::StatusOr<Ref<Gradient>>& gradient) {
                     return gradient.ok() ? deliver(*gradient)
                                          : gradient.status();
                   });
  }
  CountFinishedTask();
  return ScheduleDrain(queues_[0]);
}

absl::Status LocalPass::ScheduleDrain(ReadyQueue& queue) {
  Executor& executor =
      queue.device.is_cpu() ? *executor_ : queue.device.impl()->worker();
  Task drain = [weak = weak_from_this(), &queue] {
    if (const auto self = weak.lock()) {
      self->Enter([&] { return self->Drain(queue); });
    }
  };
  return executor.TryExecute(drain);
}

absl::Status LocalPass::Drain(ReadyQueue& queue) {
  while (!has_failed_.load(std::memory_order_relaxed)) {
    uint32_t next = 0;
    {
      const TaskStateLock lock(*this);
      std::vector<uint32_t>& ready =
          queue.leaves.empty() ? queue.non_leaves : queue.leaves;
      if (ready.empty()) {
        queue.is_draining = false;
        break;
      }
      next = ready.back();
      ready.pop_back();
    }
    Plan::Task& task = plan_.tasks()[next];
    TANDEM_RETURN_IF_ERROR(AnnotateWithNode(*task.node, RunTask(task)));
  }
  return absl::OkStatus();
}

absl::Status LocalPass::RunTask(Plan::Task& task) {
  Node& node = *task.node;
  Step step(*this, plan_.TargetsOf(task));
  step.results_ = {slots_.data() + task.first_slot,
                   static_cast<size_t>(node.num_results())};
  if (node.has_hooks() && HasAnyGradient(step.results_)) {
    TANDEM_RETURN_IF_ERROR(node.RunHooks(Node::When::kBefore, step));
  }
  // This task is an input whose gradient is only captured. It stays in its slot
  // until Finish.
  if (!task.runs) {
    CountFinishedTask();
    return absl::OkStatus();
  }
  // The node may move from its results. If the pass must return them, give the
  // node references of its own, and leave those in the slots alone.
  Gradients copy;
  if (task.is_captured) {
    copy.assign(step.results_.begin(), step.results_.end());
    step.results_ = absl::MakeSpan(copy);
  }
  const bool has_gradient = HasAnyGradient(step.results_);
  TANDEM_RETURN_IF_ERROR(node.Run(step, has_gradient, options_.keep_graph));
  // Free the incoming gradients as early as possible.
  for (Ref<Gradient>& result : std::exchange(step.results_, {})) {
    result = nullptr;
  }
  if (!step.deferred_operands_) return CompleteTask(task, step, has_gradient);
  AwaitOperands(task, *step.deferred_operands_);
  return absl::OkStatus();
}

void LocalPass::AwaitOperands(Plan::Task& task,
                              const Future<Gradients>& operands) {
  const auto complete =
      [this, &task](const absl::StatusOr<Gradients>& given) -> absl::Status {
    TANDEM_RETURN_IF_ERROR(given.status());
    Step step(*this, plan_.TargetsOf(task));
    if (given->size() != step.operands_.size()) {
      return InvalidArgument("it gave %d gradients for %d operands",
                             given->size(), step.operands_.size());
    }
    std::ranges::copy(*given, step.operands_.begin());
    return CompleteTask(task, step, /*has_run=*/true);
  };
  EnterWhenFinal(operands,
                 [complete, &task](const absl::StatusOr<Gradients>& given) {
                   return AnnotateWithNode(*task.node, complete(given));
                 });
}

absl::Status LocalPass::CompleteTask(Plan::Task& task, Step& step,
                                     bool has_run) {
  const Node& node = *task.node;
  if (has_run && node.has_hooks()) {
    TANDEM_RETURN_IF_ERROR(node.RunHooks(Node::When::kAfter, step));
  }
  const absl::Span<const Edge> edges = node.edges();
  for (size_t i = 0; i < edges.size(); ++i) {
    if (!step.Needs(i)) continue;
    if (options_.check_nan) {
      TANDEM_RETURN_IF_ERROR(CheckNan(step.operands_[i], node.stream(),
                                      "its gradient for operand", i));
    }
    TANDEM_RETURN_IF_ERROR(Deliver(step.targets_[i], edges[i].result,
                                   std::move(step.operands_[i]),
                                   node.stream()));
  }
  if (task.next_in_turn != Plan::kNone) {
    TANDEM_RETURN_IF_ERROR(Accumulate(task.next_in_turn, 0, nullptr));
  }
  CountFinishedTask();
  return absl::OkStatus();
}

absl::Status LocalPass::Deliver(uint32_t target, int result,
                                Ref<Gradient> gradient,
                                const Stream& producer) {
  if (target == Plan::kNone) return absl::OkStatus();
  const Stream& consumer = plan_.tasks()[target].node->stream();
  if (!gradient || producer == consumer) {
    return Accumulate(target, result, std::move(gradient));
  }
  const Event produced = producer.Record();
  if (!consumer.is_cpu()) {
    gradient->RecordStream(consumer);
    if (tandem::internal::TryWaitOn(produced, consumer)) {
      return Accumulate(target, result, std::move(gradient));
    }
  }
  // The consumer's device cannot wait for the producer, and this thread must
  // not block. Deliver the gradient once the producer has caught up.
  EnterWhenFinal(produced, [=, this](const absl::Status& passed) mutable {
    return passed.ok() ? Accumulate(target, result, std::move(gradient))
                       : passed;
  });
  return absl::OkStatus();
}

absl::Status LocalPass::Accumulate(uint32_t target, int result,
                                   Ref<Gradient> gradient) {
  Plan::Task& task = plan_.tasks()[target];
  const Node& node = *task.node;
  Ref<Gradient>& slot = slots_[task.first_slot + result];
  ReadyQueue& queue = QueueOf(node);
  // Gradient::Plus is user code and must run without the lock, so the sum so
  // far is taken out of its slot first. Another thread may refill the slot
  // before Plus returns, hence the loop.
  while (true) {
    Ref<Gradient> earlier;
    {
      const TaskStateLock lock(*this);
      if (gradient && slot) {
        std::swap(earlier, slot);
      } else {
        if (gradient) slot = std::move(gradient);
        if (--task.dependencies > 0) return absl::OkStatus();
        (node.edges().empty() ? queue.leaves : queue.non_leaves)
            .push_back(target);
        if (std::exchange(queue.is_draining, true)) return absl::OkStatus();
        break;
      }
    }
    TANDEM_ASSIGN_OR_RETURN(gradient,
                            earlier->Plus(std::move(gradient), node.stream()));
    if (options_.check_nan) {
      TANDEM_RETURN_IF_ERROR(Annotate(
          CheckNan(gradient, node.stream(), "the sum for result", result),
          node.name()));
    }
  }
  return ScheduleDrain(queue);
}

absl::Status LocalPass::CheckNan(const Ref<Gradient>& gradient,
                                 const Stream& stream, const char* what,
                                 size_t index) const {
  if (!options_.check_nan || !gradient) return absl::OkStatus();
  TANDEM_ASSIGN_OR_RETURN(const bool has_nan, gradient->HasNan(stream));
  if (!has_nan) return absl::OkStatus();
  return absl::OutOfRangeError(
      absl::StrFormat("%s %d has the first NaN", what, index));
}

LocalPass::ReadyQueue& LocalPass::QueueOf(const Node& node) {
  if (queues_.size() == 1) return queues_[0];
  return *std::ranges::find(queues_, node.stream().device(),
                            &ReadyQueue::device);
}

void LocalPass::CountFinishedTask() {
  if (const TaskStateLock lock(*this); --unfinished_tasks_ > 0) return;
  JoinStreams();
}

// The leaves' streams wait too, because an optimizer on one of them will
// overwrite a parameter that the other streams may still be reading.
void LocalPass::JoinStreams() {
  std::vector<Event> ends;
  for (const Stream& stream : plan_.streams()) ends.push_back(stream.Record());
  std::vector<Stream> followers = {options_.stream};
  for (const uint32_t leaf : plan_.leaves()) {
    const Stream& stream = plan_.tasks()[leaf].node->stream();
    if (std::ranges::find(followers, stream) == followers.end()) {
      followers.push_back(stream);
    }
  }
  // The pass ends only after the events that the host must wait for: all of
  // them for a caller on the CPU, and any that a follower cannot wait for.
  std::vector<Event> host_waits;
  if (options_.stream.is_cpu()) host_waits = ends;
  for (const Stream& follower : followers) {
    for (size_t i = 0; i < ends.size() && !follower.is_cpu(); ++i) {
      if (plan_.streams()[i] != follower &&
          !tandem::internal::TryWaitOn(ends[i], follower)) {
        host_waits.push_back(ends[i]);
      }
    }
  }
  if (host_waits.empty()) {
    is_complete_ = true;
    return;
  }
  EnterWhenFinal(JoinAll(host_waits), [this](const absl::Status& passed) {
    is_complete_ = true;
    return passed;
  });
}

}  // namespace tandem::autograd::engine
