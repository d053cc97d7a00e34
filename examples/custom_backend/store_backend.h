#ifndef TANDEM_EXAMPLES_CUSTOM_BACKEND_STORE_BACKEND_H_
#define TANDEM_EXAMPLES_CUSTOM_BACKEND_STORE_BACKEND_H_

#include "tandem/c10d/backend.h"

namespace example {

// Returns the factory of an example backend that passes every byte through the
// group's store. It is slow, but short enough to read in one sitting. It has no
// barrier, send or receive, and moves at most 4 MiB to or from each peer in a
// collective.
//
//   tandem::c10d::ProcessGroup::Create({.backend = example::StoreBackend()});
tandem::c10d::BackendFactory StoreBackend();

}  // namespace example

#endif  // TANDEM_EXAMPLES_CUSTOM_BACKEND_STORE_BACKEND_H_
