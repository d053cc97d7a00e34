#ifndef TANDEM_C10D_TCP_TCP_H_
#define TANDEM_C10D_TCP_TCP_H_

#include "tandem/c10d/backend.h"
#include "tandem/c10d/network_options.h"  // IWYU pragma: export

namespace tandem::c10d {

// Returns a factory for the backend that runs over TCP, and so works for ranks
// on any hosts. It needs no other library. A rank connects to about log N
// others, and to the rest only if it sends to them or calls AllToAll.
//
// `options` says where this rank listens: see NetworkOptions.
BackendFactory TcpBackend(NetworkOptions options = {});

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_TCP_TCP_H_
