#include "tandem/integrations/pytorch/native/backend/job.h"

#include <future>
#include <thread>
#include <utility>

#include "tandem/integrations/pytorch/native/backend/callback_order.h"
#include "tandem/integrations/pytorch/native/backend/errors.h"
#include "tandem/integrations/pytorch/native/backend/interpreter.h"

namespace tandem::pytorch {
namespace {

c10::intrusive_ptr<c10d::Backend> BackendOf(Owned<tandem_group> handle,
                                            std::chrono::milliseconds timeout) {
  return c10::make_intrusive<Backend>(Group::Adopt(std::move(handle)), timeout);
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> CreateJob(std::chrono::milliseconds timeout) {
  // Creation cannot be cancelled, so it runs on a thread that Ctrl-C abandons.
  // If that thread still gets a group, it releases the group as it ends.
  std::packaged_task<Owned<tandem_group>()> create([timeout] {
    const tandem_group_options options = {.struct_size = sizeof options,
                                          .timeout = timeout.count()};
    Owned<tandem_group> handle;
    Check(tandem_group_create(&options, Out(handle)));
    return handle;
  });
  std::future<Owned<tandem_group>> created = create.get_future();
  std::thread(std::move(create)).detach();
  WaitInterruptibly([&](int64_t milliseconds) {
    return created.wait_for(std::chrono::milliseconds(milliseconds)) ==
           std::future_status::ready;
  });
  return BackendOf(created.get(), timeout);
}

c10::intrusive_ptr<c10d::Backend> Regroup(const Backend& current,
                                          std::chrono::milliseconds patience,
                                          int min_size) {
  const tandem_regroup_options options = {sizeof options, patience.count(),
                                          min_size};
  Owned<tandem_group> next;
  Check(tandem_group_regroup(current.group()->handle().get(), &options,
                             Out(next)),
        {}, current.getRank());
  return BackendOf(std::move(next), current.timeout());
}

c10::intrusive_ptr<c10d::Backend> Grow(const Backend& current,
                                       std::chrono::milliseconds patience,
                                       int min_size, int max_size) {
  CallbackOrder::AwaitEarlierCallbacks();  // Growing is a collective.
  const tandem_regroup_options options = {sizeof options, patience.count(),
                                          min_size, max_size};
  Owned<tandem_group> next;
  Check(tandem_group_grow(current.group()->handle().get(), &options, Out(next)),
        {}, current.getRank());
  if (!next) return nullptr;
  return BackendOf(std::move(next), current.timeout());
}

}  // namespace tandem::pytorch
