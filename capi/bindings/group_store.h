// Obtains the store of a new group, for tandem_group_store.
//
// A ProcessGroup offers a store of its own only to its backend's factory, which
// it calls on the thread that creates the group. So the C ABI wraps the factory
// in one that leaves the store in a variable of that thread.

#ifndef TANDEM_CAPI_BINDINGS_GROUP_STORE_H_
#define TANDEM_CAPI_BINDINGS_GROUP_STORE_H_

#include <memory>

#include "tandem/c10d/backend.h"
#include "tandem/c10d/store/store.h"

namespace tandem::capi {

// Returns a factory that records the group's store, and then calls `factory`.
// Subgroups and later epochs inherit it.
c10d::BackendFactory RecordingGroupStore(c10d::BackendFactory factory);

// Returns the store that such a factory last recorded on this thread, or null,
// and clears the record. Call it after each attempt to create a group.
std::shared_ptr<c10d::Store> TakeGroupStore();

}  // namespace tandem::capi

#endif  // TANDEM_CAPI_BINDINGS_GROUP_STORE_H_
