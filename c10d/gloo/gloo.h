#ifndef TANDEM_C10D_GLOO_GLOO_H_
#define TANDEM_C10D_GLOO_GLOO_H_

#include "tandem/c10d/backend.h"
#include "tandem/c10d/network_options.h"  // IWYU pragma: export

namespace tandem::c10d {

// Returns a factory for the backend that runs over Gloo's TCP transport, and so
// works for ranks on any hosts. TcpBackend is faster, and needs no library.
//
// `options` says where this rank listens: see NetworkOptions.
BackendFactory GlooBackend(NetworkOptions options = {});

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_GLOO_GLOO_H_
