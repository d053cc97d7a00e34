#ifndef TANDEM_C10D_SHM_SHM_H_
#define TANDEM_C10D_SHM_SHM_H_

#include <cstddef>
#include <optional>

#include "tandem/c10d/backend.h"

namespace tandem::c10d {

// Options for ShmBackend.
struct ShmOptions {
  // The capacity of this rank's pool, which is the shared memory behind
  // group.allocator(). The pool takes memory only as tensors are allocated, and
  // a peer maps only as much of it as their collectives have used. The default
  // is the memory of the host or container, or less if ulimits require that.
  std::optional<size_t> pool_bytes;
};

// Returns a factory for the backend whose ranks are all on one host and
// exchange data through shared memory. The ranks must run as the same user and
// in the same network namespace.
//
// A large operation is fastest if its input is from group.allocator(), which
// peers access in place. Other tensors are copied through shared buffers.
BackendFactory ShmBackend(ShmOptions options = {});

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SHM_SHM_H_
