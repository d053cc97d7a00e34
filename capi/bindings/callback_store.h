#ifndef TANDEM_CAPI_BINDINGS_CALLBACK_STORE_H_
#define TANDEM_CAPI_BINDINGS_CALLBACK_STORE_H_

#include <memory>

#include "absl/status/statusor.h"
#include "tandem/c10d/store/store.h"
#include "tandem/tandem.h"

namespace tandem::capi {

// Returns a Store that runs on a C program's `callbacks`, or InvalidArgument if
// one is missing. It has what creating a group needs, and what the C ABI
// offers. Its other methods, such as those of queues, return Unimplemented.
//
// It waits for a key by polling. A store with a timed wait of its own would
// spare the polls, but PyTorch's logs a warning each time that such a wait
// ends.
absl::StatusOr<std::shared_ptr<c10d::Store>> NewCallbackStore(
    const tandem_store_callbacks& callbacks);

}  // namespace tandem::capi

#endif  // TANDEM_CAPI_BINDINGS_CALLBACK_STORE_H_
