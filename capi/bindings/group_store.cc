#include "tandem/capi/bindings/group_store.h"

#include <utility>

#include "tandem/c10d/store/prefix_store.h"

namespace tandem::capi {
namespace {

thread_local std::shared_ptr<c10d::Store> recorded_store;

}  // namespace

c10d::BackendFactory RecordingGroupStore(c10d::BackendFactory factory) {
  return [factory = std::move(factory)](auto& bootstrap) {
    // The prefix keeps the program's keys apart from the backend's.
    recorded_store =
        std::make_shared<c10d::PrefixStore>("program", bootstrap.store());
    return factory(bootstrap);
  };
}

std::shared_ptr<c10d::Store> TakeGroupStore() {
  return std::exchange(recorded_store, nullptr);
}

}  // namespace tandem::capi
