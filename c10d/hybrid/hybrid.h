#ifndef TANDEM_C10D_HYBRID_HYBRID_H_
#define TANDEM_C10D_HYBRID_HYBRID_H_

#include "tandem/c10d/backend.h"
#include "tandem/c10d/network_options.h"  // IWYU pragma: export
#include "tandem/c10d/shm/shm.h"          // IWYU pragma: export

namespace tandem::c10d {

// Returns a factory for the backend that suits several ranks on each of several
// hosts. An allreduce or broadcast of more than 8 KiB goes through shared
// memory within each host, and only one rank of each host sends it over the
// network. All other operations run as on GlooBackend, and so does an average
// of float16, or of values so large that their sum could overflow.
BackendFactory HybridBackend(NetworkOptions network = {}, ShmOptions shm = {});

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_HYBRID_HYBRID_H_
