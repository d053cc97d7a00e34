#ifndef TANDEM_EXAMPLES_CUSTOM_BACKEND_STORE_BACKEND_H_
#define TANDEM_EXAMPLES_CUSTOM_BACKEND_STORE_BACKEND_H_

#include "tandem/c10d/backend.h"

namespace example {

// A backend that passes every byte through the group's store. It is slow, and
// short enough to read at a sitting. It has no barrier, send or receive, and
// takes at most 4 MiB for each peer.
//
//   tandem::c10d::ProcessGroup::Create({.backend = example::StoreBackend()});
tandem::c10d::BackendFactory StoreBackend();

}  // namespace example

#endif  // TANDEM_EXAMPLES_CUSTOM_BACKEND_STORE_BACKEND_H_
