#ifndef TANDEM_C10D_HYBRID_HYBRID_H_
#define TANDEM_C10D_HYBRID_HYBRID_H_

#include "tandem/c10d/backend.h"
#include "tandem/c10d/network_options.h"  // IWYU pragma: export
#include "tandem/c10d/shm/shm.h"          // IWYU pragma: export

namespace tandem::c10d {

// The backend for several ranks on each of several hosts. An allreduce or
// broadcast of more than 8 KiB goes through shared memory inside each host, and
// only one rank of each takes it across the network. All else, an average of
// float16 too, is as GlooBackend.
BackendFactory HybridBackend(NetworkOptions network = {}, ShmOptions shm = {});

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_HYBRID_HYBRID_H_
