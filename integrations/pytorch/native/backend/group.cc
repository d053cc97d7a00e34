#include "tandem/integrations/pytorch/native/backend/group.h"

#include <utility>
#include <vector>

#include "tandem/integrations/pytorch/native/backend/errors.h"
#include "tandem/integrations/pytorch/native/backend/interpreter.h"
#include "tandem/integrations/pytorch/native/backend/work.h"

namespace tandem::pytorch {
namespace {

// How long Close waits for operations that the program has not waited for. Some
// never end, such as a receive that nothing was sent to.
constexpr tandem_milliseconds kGracePeriod = 2000;

// The groups that CloseAll closes.
struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<Group>> groups;
};

Registry& TheRegistry() {
  static Registry& registry = *new Registry;
  return registry;
}

void Register(const std::shared_ptr<Group>& group) {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  std::erase_if(registry.groups, [](const auto& it) { return it.expired(); });
  registry.groups.push_back(group);
}

}  // namespace

std::shared_ptr<Group> Group::Join(const c10::intrusive_ptr<c10d::Store>& store,
                                   int rank, int size,
                                   std::chrono::milliseconds timeout,
                                   c10::IntArrayRef global_ranks) {
  if (timeout.count() <= 0) Fail("the timeout must be at least a millisecond");
  std::shared_ptr<Group> group(
      new Group(std::make_shared<StoreAdapter>(store)));
  const Owned<tandem_store> adapted = StoreAdapter::Wrap(group->store_);
  const tandem_group_options options = {.struct_size = sizeof options,
                                        .timeout = timeout.count(),
                                        .rank = rank,
                                        .size = size,
                                        .store = adapted.get(),
                                        .store_host = HostOf(*store)};
  Owned<tandem_group> handle;
  group->store_->SetInterruptCheck(CheckAdoptedGroups);
  Owned<tandem_error> error(tandem_group_create(&options, Out(handle)));
  group->store_->SetInterruptCheck(nullptr);
  group->handle_ = std::move(handle);
  group->store_->RethrowInterrupt();
  // A peer that saw the loss first has failed the creation with another error.
  if (error) CheckAdoptedGroups();
  Check(error.release(), global_ranks, rank);

  // The rank that hosts the store may exit as soon as it returns, so it must
  // not return while another still polls the store for the end of the creation.
  Owned<tandem_future> barrier;
  Check(tandem_barrier(group->handle_.get(), Out(barrier)));
  AwaitFinal(barrier.get());
  Check(tandem_future_wait(barrier.get()), global_ranks, rank);

  Register(group);
  return group;
}

std::shared_ptr<Group> Group::Adopt(Owned<tandem_group> handle) {
  std::shared_ptr<Group> group(new Group(nullptr));
  group->handle_ = std::move(handle);
  Register(group);
  return group;
}

void Group::CloseAll() {
  Registry& registry = TheRegistry();
  std::unique_lock lock(registry.mutex);
  const auto groups = std::exchange(registry.groups, {});
  lock.unlock();
  for (const std::weak_ptr<Group>& each : groups) {
    if (const std::shared_ptr<Group> group = each.lock()) group->Close();
  }
}

void Group::CheckAdoptedGroups() {
  Registry& registry = TheRegistry();
  std::unique_lock lock(registry.mutex);
  const auto groups = registry.groups;
  lock.unlock();
  for (const std::weak_ptr<Group>& each : groups) {
    const std::shared_ptr<Group> group = each.lock();
    if (!group || !group->is_adopted()) continue;
    const std::shared_ptr<tandem_group> handle = group->handle_or_null();
    if (!handle) continue;
    const int rank = tandem_group_rank(handle.get());
    const Owned<tandem_error> error(tandem_group_check_peers(handle.get()));
    if (tandem_error_is_loss(error.get(), rank)) {
      Fail("cannot create the process group: " +
           Describe(error.get(), {}, rank));
    }
  }
}

std::shared_ptr<tandem_group> Group::handle_or_null() const {
  const std::lock_guard lock(mutex_);
  return handle_;
}

std::shared_ptr<tandem_group> Group::handle() const {
  std::shared_ptr<tandem_group> handle = handle_or_null();
  if (!handle) Fail("the process group was destroyed");
  return handle;
}

void Group::Abort(const char* reason) {
  if (const std::shared_ptr<tandem_group> handle = handle_or_null()) {
    Check(tandem_group_abort(handle.get(), reason));
  }
}

void Group::Close() {
  // A child made by fork leaves the group and its store to the parent.
  if (getpid() != creator_) return;
  // Callbacks may need the GIL, and releasing the handle waits for them.
  WithoutGil([this] {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<tandem_group> handle = std::move(handle_);
    lock.unlock();
    if (store_) store_->Detach();
    // The operations themselves report the group's failure, if it had one.
    if (handle) {
      tandem_error_free(tandem_group_close(handle.get(), kGracePeriod));
    }
  });
}

}  // namespace tandem::pytorch
