#ifndef TANDEM_C10D_GLOO_GLOO_H_
#define TANDEM_C10D_GLOO_GLOO_H_

#include "tandem/c10d/backend.h"
#include "tandem/c10d/network_options.h"  // IWYU pragma: export

namespace tandem::c10d {

// The backend for ranks on any hosts, over Gloo's TCP transport. If `options`
// are empty, the first interface in GLOO_SOCKET_IFNAME counts, if there is one.
BackendFactory GlooBackend(NetworkOptions options = {});

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_GLOO_GLOO_H_
