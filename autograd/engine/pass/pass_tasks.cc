// How a pass runs its nodes, and moves gradients between them.

#include <algorithm>
#include <utility>

#include "tandem/autograd/engine/pass/local_pass.h"
#include "tandem/core/status.h"

namespace tandem::autograd::engine {
namespace {

absl::Status Blame(const Node& node, absl::Status status) {
  if (status.ok()) return status;
  return Annotate(status, absl::StrFormat("backward of %s", node.name()));
}

bool HasAny(absl::Span<const Ref<Gradient>> gradients) {
  return std::ranges::any_of(gradients, &Ref<Gradient>::get);
}

}  // namespace

// No user's code runs while one is held, so a pass cannot cease to be solitary.
class LocalPass::BooksLock {
 public:
  explicit BooksLock(LocalPass& pass) {
    if (!pass.is_solitary_) lock_ = std::unique_lock(pass.books_mutex_);
  }

 private:
  std::unique_lock<Mutex> lock_;
};

absl::Status LocalPass::DeliverRoots() {
  // The roots count as a task, and this thread as the first lane's until they
  // are in, so that it stays the only one in a solitary pass.
  unfinished_ = plan_.num_needed() + 1;
  lanes_[0].is_served = true;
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
    Later(*roots_[i].later,
          [deliver](const absl::StatusOr<Ref<Gradient>>& gradient) {
            return gradient.ok() ? deliver(*gradient) : gradient.status();
          });
  }
  CountFinishedTask();
  AskToServe(lanes_[0]);
  return absl::OkStatus();
}

void LocalPass::AskToServe(Lane& lane) {
  Executor& executor =
      lane.device.is_cpu() ? *executor_ : lane.device.impl()->worker();
  executor.Execute([weak = weak_from_this(), &lane] {
    if (const auto self = weak.lock()) {
      self->Work([&] { return self->Serve(lane); });
    }
  });
}

absl::Status LocalPass::Serve(Lane& lane) {
  while (!has_failed_.load(std::memory_order_relaxed)) {
    uint32_t next = 0;
    {
      const BooksLock lock(*this);
      std::vector<uint32_t>& ready =
          lane.leaves.empty() ? lane.others : lane.leaves;
      if (ready.empty()) {
        lane.is_served = false;
        break;
      }
      next = ready.back();
      ready.pop_back();
    }
    Plan::Task& task = plan_.tasks()[next];
    TANDEM_RETURN_IF_ERROR(Blame(*task.node, RunTask(task)));
  }
  return absl::OkStatus();
}

absl::Status LocalPass::RunTask(Plan::Task& task) {
  Node& node = *task.node;
  Step step(*this, plan_.TargetsOf(task));
  step.results_ = {slots_.data() + task.first_slot,
                   static_cast<size_t>(node.num_results())};
  if (node.has_hooks() && HasAny(step.results_)) {
    TANDEM_RETURN_IF_ERROR(node.RunHooks(Node::When::kBefore, step));
  }
  if (!task.runs) {
    CountFinishedTask();
    return absl::OkStatus();
  }
  Gradients copy;
  if (task.is_captured) {
    copy.assign(step.results_.begin(), step.results_.end());
    step.results_ = absl::MakeSpan(copy);
  }
  const bool has_gradient = HasAny(step.results_);
  TANDEM_RETURN_IF_ERROR(node.Run(step, has_gradient, options_.keep_graph));
  for (Ref<Gradient>& result : std::exchange(step.results_, {})) {
    result = nullptr;
  }
  if (!step.later_) return Complete(task, step, has_gradient);
  AwaitOperands(task, *step.later_);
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
    return Complete(task, step, /*has_run=*/true);
  };
  Later(operands, [complete, &task](const absl::StatusOr<Gradients>& given) {
    return Blame(*task.node, complete(given));
  });
}

absl::Status LocalPass::Complete(Plan::Task& task, Step& step, bool has_run) {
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
  if (!consumer.is_cpu()) {
    producer.Record().WaitOn(consumer);
    gradient->RecordStream(consumer);
    return Accumulate(target, result, std::move(gradient));
  }
  // The CPU has no queue to wait in, and this thread must stay free.
  Later(producer.Record(), [=, this](const absl::Status& passed) mutable {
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
  Lane& lane = LaneOf(node);
  // Plus is the user's code, so the sum so far is taken out of the books. By
  // the time it returns another thread may have filled the slot again.
  while (true) {
    Ref<Gradient> earlier;
    {
      const BooksLock lock(*this);
      if (gradient && slot) {
        std::swap(earlier, slot);
      } else {
        if (gradient) slot = std::move(gradient);
        if (--task.awaited > 0) return absl::OkStatus();
        (node.edges().empty() ? lane.leaves : lane.others).push_back(target);
        if (std::exchange(lane.is_served, true)) return absl::OkStatus();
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
  AskToServe(lane);
  return absl::OkStatus();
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

LocalPass::Lane& LocalPass::LaneOf(const Node& node) {
  if (lanes_.size() == 1) return lanes_[0];
  return *std::ranges::find(lanes_, node.stream().device(), &Lane::device);
}

void LocalPass::CountFinishedTask() {
  if (const BooksLock lock(*this); --unfinished_ > 0) return;
  JoinStreams();
}

// A leaf's stream waits too, since an optimizer there will overwrite what the
// other streams may still be reading.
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
  for (const Stream& follower : followers) {
    for (size_t i = 0; i < ends.size() && !follower.is_cpu(); ++i) {
      if (plan_.streams()[i] != follower) ends[i].WaitOn(follower);
    }
  }
  if (ends.empty() || !options_.stream.is_cpu()) {
    is_complete_ = true;
    return;
  }
  Later(JoinAll(ends), [this](const absl::Status& passed) {
    is_complete_ = true;
    return passed;
  });
}

}  // namespace tandem::autograd::engine
