// Process groups, with the store and every backend that needs no GPU.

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

namespace tandem::c10d {

// Joins this job's group, and returns once it is usable on every rank.
//
// What `options` leave out comes from the environment: see docs/c10d.md. The
// backend is the one that TANDEM_BACKEND names. Otherwise it is shm on one
// host, gloo if every rank has a host to itself, and hybrid in between.
absl::StatusOr<ProcessGroup> InitProcessGroup(const InitOptions& options = {});

// The backend called `name`. An empty name chooses as InitProcessGroup does.
absl::StatusOr<BackendFactory> BackendByName(std::string_view name);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_C10D_H_
