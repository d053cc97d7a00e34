// The methods of Backend that concern the group as a whole, and the frame in
// which operations.cc issues each call.

#include "tandem/integrations/pytorch/native/backend/backend.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <utility>

#include "tandem/integrations/pytorch/native/backend/callback_order.h"
#include "tandem/integrations/pytorch/native/backend/errors.h"

namespace tandem::pytorch {

Backend::Backend(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                 int size, std::chrono::milliseconds timeout,
                 std::vector<int64_t> global_ranks)
    : c10d::Backend(rank, size),
      global_ranks_(
          std::make_shared<std::vector<int64_t>>(std::move(global_ranks))),
      group_(Group::Join(store, rank, size, timeout, *global_ranks_)),
      timeout_(timeout) {
  init();
}

Backend::Backend(std::shared_ptr<Group> group,
                 std::chrono::milliseconds timeout)
    : c10d::Backend(tandem_group_rank(group->handle().get()),
                    tandem_group_size(group->handle().get())),
      global_ranks_(std::make_shared<std::vector<int64_t>>()),
      group_(std::move(group)),
      timeout_(timeout) {
  Check(tandem_group_set_timeout(group_->handle().get(), timeout.count()));
  init();
}

std::string Backend::transport() const {
  return tandem_group_backend(group_->handle().get());
}

c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), timeout_.load());
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  Check(tandem_group_set_timeout(group_->handle().get(), timeout.count()));
  timeout_ = timeout;
}

c10::intrusive_ptr<c10d::Backend> Backend::split(
    const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
    const c10::intrusive_ptr<Options>& options) {
  const auto own = std::ranges::find(ranks, rank_);
  if (own == ranks.end()) return nullptr;
  std::vector<int64_t> global_ranks;
  global_ranks.reserve(ranks.size());
  for (const int rank : ranks) {
    global_ranks.push_back(global_ranks_->empty() ? rank
                                                  : global_ranks_->at(rank));
  }
  return c10::make_intrusive<Backend>(store, own - ranks.begin(), ranks.size(),
                                      options->timeout,
                                      std::move(global_ranks));
}

at::Tensor Backend::allocateTensor(int64_t count, at::TensorOptions options) {
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, options.dtype().itemsize(), &bytes)) {
    Fail(c10::str("cannot allocate ", count, " elements"));
  }
  if (!options.device().is_cpu()) Fail("the group's memory is on the CPU");
  Owned<tandem_allocator> allocator;
  Check(tandem_group_allocator(group_->handle().get(), Out(allocator)));
  Owned<tandem_block> block;
  Check(tandem_allocate(allocator.get(), bytes, nullptr, Out(block)));
  void* const data = tandem_block_data(block.get());
  return at::for_blob(data, count)
      .context(block.release(),
               [](void* it) { Release()(static_cast<tandem_block*>(it)); })
      .options(options)
      .make_tensor();
}

void Backend::startCoalescing() {
  const std::lock_guard lock(coalescing_mutex_);
  coalesced_.emplace();
}

Backend::AnyWork Backend::endCoalescing() {
  const std::lock_guard lock(coalescing_mutex_);
  if (!coalesced_) Fail("endCoalescing was called without startCoalescing");
  return c10::make_intrusive<JoinedWork>(
      rank_, *std::exchange(coalesced_, std::nullopt));
}

Backend::AnyWork Backend::Run(const CallInfo& info,
                              c10::function_ref<void(Call&)> issue) {
  const bool is_collective = !c10d::isP2POp(info.type);
  if (is_collective) {
    CallbackOrder::AwaitEarlierCallbacks();
    ++collectives_;
  }
  auto work = c10::make_intrusive<Work>(rank_, global_ranks_, info.type,
                                        info.title, info.inputs, info.results);
  Call call(group_->handle(), *work, info.timeout);
  try {
    issue(call);
  } catch (...) {
    if (is_collective) call.Refuse();
    throw;
  }
  const std::lock_guard lock(coalescing_mutex_);
  if (coalesced_) coalesced_->emplace_back(work);
  return work;
}

}  // namespace tandem::pytorch
