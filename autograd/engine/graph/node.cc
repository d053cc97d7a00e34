// Implements engine/node.h: a node's hooks, the release of its saved values,
// and its deletion.

#include "tandem/autograd/engine/node.h"

#include <map>
#include <memory>

#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd::engine {
namespace {

// The flag in Node::run_state_ that says that a pass has run the node without
// keep_graph, so that no further run may start.
constexpr uint32_t kConsumed = 1U << 31;

// The nodes that this thread has yet to delete, and whether a call of
// Node::Destroy further up its stack is already deleting them.
thread_local Node* nodes_to_delete = nullptr;
thread_local bool deleting = false;

}  // namespace

// The hooks of one node. RunHooks walks a snapshot of them, so that it need not
// hold the lock. Add and Remove only drop that snapshot, and the next run makes
// a new one.
//
// Thread-safe.
class Node::Hooks {
 public:
  struct Entry {
    When when;
    std::shared_ptr<const Hook> hook;
  };
  using List = std::vector<Entry>;

  // Returns the hooks in the order in which they were added.
  std::shared_ptr<const List> Snapshot() {
    const MutexLock lock(mutex_);
    if (snapshot_ == nullptr) {
      auto list = std::make_shared<List>();
      for (const auto& [id, entry] : entries_) list->push_back(entry);
      snapshot_ = std::move(list);
    }
    return snapshot_;
  }

  int Add(When when, Hook hook) {
    Entry entry = {when, std::make_shared<const Hook>(std::move(hook))};
    const MutexLock lock(mutex_);
    entries_.emplace(++last_id_, std::move(entry));
    snapshot_ = nullptr;
    return last_id_;
  }

  void Remove(int id) {
    // Declared before the lock, so that the hook is destroyed after the unlock.
    std::map<int, Entry>::node_type removed;
    const MutexLock lock(mutex_);
    removed = entries_.extract(id);
    snapshot_ = nullptr;
  }

 private:
  Mutex mutex_;
  std::map<int, Entry> entries_ ABSL_GUARDED_BY(mutex_);  // By id.
  // A copy of `entries_`, or null if they have changed since it was made.
  std::shared_ptr<const List> snapshot_ ABSL_GUARDED_BY(mutex_);
  int last_id_ ABSL_GUARDED_BY(mutex_) = 0;
};

Node::~Node() { delete hooks_.load(std::memory_order_relaxed); }

uint64_t Node::NextTurn() {
  static constinit std::atomic<uint64_t> last = 0;
  return ++last;
}

int Node::AddHook(When when, Hook hook) {
  // Most nodes never have a hook, so the first caller installs the list.
  auto fresh = std::make_unique<Hooks>();
  Hooks* hooks = nullptr;
  if (hooks_.compare_exchange_strong(hooks, fresh.get())) {
    hooks = fresh.release();
  }
  return hooks->Add(when, std::move(hook));
}

void Node::RemoveHook(int id) {
  if (has_hooks()) hooks_.load()->Remove(id);
}

absl::Status Node::RunHooks(When when, Step& step) const {
  const std::shared_ptr<const Hooks::List> list = hooks_.load()->Snapshot();
  for (const Hooks::Entry& entry : *list) {
    if (entry.when != when) continue;
    TANDEM_RETURN_IF_ERROR(Annotate(
        CatchExceptions([&] { return (*entry.hook)(step); }), "a hook"));
  }
  return absl::OkStatus();
}

absl::Status Node::Run(Step& step, bool has_gradient, bool keep) {
  const auto apply = [&] {
    if (!has_gradient && !RunsWithoutGradient()) return absl::OkStatus();
    return CatchExceptions([&] { return Apply(step); });
  };
  if (IsReusable()) return apply();

  uint32_t runs = run_state_.load(std::memory_order_relaxed);
  do {
    if ((runs & kConsumed) != 0) {
      return FailedPrecondition(
          "an earlier pass freed its saved values; give that pass keep_graph");
    }
  } while (!run_state_.compare_exchange_weak(
      runs, (runs + 1) | (keep ? 0 : kConsumed), std::memory_order_acquire));
  absl::Status status = apply();
  // The last run to leave a consumed node releases the saved values. A run that
  // consumed an idle node knows that it is the last, and can skip the atomic
  // decrement.
  const bool was_alone = runs == 0 && !keep;
  if (was_alone ||
      run_state_.fetch_sub(1, std::memory_order_acq_rel) == (kConsumed | 1)) {
    ReleaseSaved();
  }
  return status;
}

// Deleting a node drops its edges and saved values, which may drop the last
// references to other nodes. The calls of Destroy for those only add them to
// the list, and the outermost call's loop deletes them.
void Node::Destroy() {
  next_to_delete_ = std::exchange(nodes_to_delete, this);
  if (std::exchange(deleting, true)) return;
  while (nodes_to_delete != nullptr) {
    delete std::exchange(nodes_to_delete, nodes_to_delete->next_to_delete_);
  }
  deleting = false;
}

}  // namespace tandem::autograd::engine
