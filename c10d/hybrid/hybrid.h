#ifndef TANDEM_C10D_HYBRID_HYBRID_H_
#define TANDEM_C10D_HYBRID_HYBRID_H_

#include "tandem/c10d/backend.h"
#include "tandem/c10d/network_options.h"  // IWYU pragma: export
#include "tandem/c10d/shm/shm.h"          // IWYU pragma: export

namespace tandem::c10d {

// Returns a factory for the backend that suits several ranks on each of several
// hosts. Ranks on one host exchange all their data through shared memory, and
// hosts use TCP. A large collective is divided among the ranks of each host, so
// that each of them uses the network, and no data crosses it twice.
//
// `network` says where this rank listens: see NetworkOptions. `shm.pool_bytes`,
// if set, limits the memory of group.allocator().
BackendFactory HybridBackend(NetworkOptions network = {}, ShmOptions shm = {});

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_HYBRID_HYBRID_H_
