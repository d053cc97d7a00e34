// The umbrella header for process groups. It includes ProcessGroup, the stores,
// the launcher and every backend that needs no GPU.

#ifndef TANDEM_C10D_C10D_H_
#define TANDEM_C10D_C10D_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "tandem/c10d/gloo/gloo.h"               // IWYU pragma: export
#include "tandem/c10d/hybrid/hybrid.h"           // IWYU pragma: export
#include "tandem/c10d/launch.h"                  // IWYU pragma: export
#include "tandem/c10d/process_group.h"           // IWYU pragma: export
#include "tandem/c10d/shm/shm.h"                 // IWYU pragma: export
#include "tandem/c10d/store/file_store.h"        // IWYU pragma: export
#include "tandem/c10d/store/memory_store.h"      // IWYU pragma: export
#include "tandem/c10d/store/prefix_store.h"      // IWYU pragma: export
#include "tandem/c10d/store/tcp_store.h"         // IWYU pragma: export
#include "tandem/c10d/store/tcp_store_server.h"  // IWYU pragma: export
#include "tandem/c10d/tcp/tcp.h"                 // IWYU pragma: export
#include "tandem/c10d/ucx/ucx.h"                 // IWYU pragma: export

namespace tandem::c10d {

// Joins this job's group, and returns once the group is usable on every rank.
//
// Whatever `options` leave out comes from the environment: see
// docs/guides/process-groups.md. The default backend is the one that
// TANDEM_BACKEND names. If that is not set, it is shm when all ranks are on one
// host, tcp when every rank has a host to itself, and otherwise hybrid.
absl::StatusOr<ProcessGroup> InitProcessGroup(const InitOptions& options = {});

// Returns the factory of the backend called `name`: "shm", "tcp", "hybrid",
// "ucx" or "gloo". An empty name gives the default backend of InitProcessGroup.
absl::StatusOr<BackendFactory> BackendByName(std::string_view name);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_C10D_H_
