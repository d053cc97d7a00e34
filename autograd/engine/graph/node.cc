#include "tandem/autograd/engine/node.h"

#include <memory>

#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd::engine {
namespace {

// In Node::runs_.
constexpr uint32_t kSpent = 1U << 31;  // No further run may start.

thread_local Node* nodes_to_delete = nullptr;
thread_local bool deleting = false;

}  // namespace

// The list is replaced and never changed, so that hooks run under no lock.
class Node::Hooks {
 public:
  struct Entry {
    int id;
    When when;
    std::shared_ptr<const Hook> hook;
  };
  using List = std::vector<Entry>;

  std::shared_ptr<const List> list() const {
    const MutexLock lock(mutex_);
    return list_;
  }

  int Add(When when, Hook hook) {
    auto shared = std::make_shared<const Hook>(std::move(hook));
    const MutexLock lock(mutex_);
    auto longer = std::make_shared<List>(*list_);
    longer->push_back({++last_id_, when, std::move(shared)});
    list_ = std::move(longer);
    return last_id_;
  }

  void Remove(int id) {
    std::shared_ptr<const List> old;  // Ends the hook after the lock.
    const MutexLock lock(mutex_);
    auto shorter = std::make_shared<List>(*list_);
    std::erase_if(*shorter, [&](const Entry& entry) { return entry.id == id; });
    old = std::exchange(list_, std::move(shorter));
  }

 private:
  mutable Mutex mutex_;
  std::shared_ptr<const List> list_ ABSL_GUARDED_BY(mutex_) =
      std::make_shared<List>();
  int last_id_ ABSL_GUARDED_BY(mutex_) = 0;
};

Node::~Node() { delete hooks_.load(std::memory_order_relaxed); }

uint64_t Node::NextTurn() {
  static constinit std::atomic<uint64_t> last = 0;
  return ++last;
}

int Node::AddHook(When when, Hook hook) {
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
  const std::shared_ptr<const Hooks::List> list = hooks_.load()->list();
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

  uint32_t runs = runs_.load(std::memory_order_relaxed);
  do {
    if ((runs & kSpent) != 0) {
      return FailedPrecondition(
          "an earlier pass freed its saved values; give that pass keep_graph");
    }
  } while (!runs_.compare_exchange_weak(runs, (runs + 1) | (keep ? 0 : kSpent),
                                        std::memory_order_acquire));
  absl::Status status = apply();
  // A run that spent the node while it was alone can have no company.
  const bool was_alone = runs == 0 && !keep;
  if (was_alone ||
      runs_.fetch_sub(1, std::memory_order_acq_rel) == (kSpent | 1)) {
    ReleaseSaved();
  }
  return status;
}

// Deleting a node drops its edges and saved values, which may end other nodes.
// Those come back here and are only listed, for the outermost call's loop.
void Node::Destroy() {
  next_to_delete_ = std::exchange(nodes_to_delete, this);
  if (std::exchange(deleting, true)) return;
  while (nodes_to_delete != nullptr) {
    delete std::exchange(nodes_to_delete, nodes_to_delete->next_to_delete_);
  }
  deleting = false;
}

}  // namespace tandem::autograd::engine
