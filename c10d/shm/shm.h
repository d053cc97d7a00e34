#ifndef TANDEM_C10D_SHM_SHM_H_
#define TANDEM_C10D_SHM_SHM_H_

#include <cstddef>
#include <optional>

#include "tandem/c10d/backend.h"

namespace tandem::c10d {

// Options for ShmBackend.
struct ShmOptions {
  // The capacity of this rank's pool, which is the shared memory behind
  // group.allocator(). Every rank maps every pool, which takes address space
  // but no memory until a tensor is allocated. The default is the machine's
  // physical memory. It is less if ulimits require that, or if the pools of all
  // ranks would take more than 16 TiB of address space.
  std::optional<size_t> pool_bytes;
};

// Returns a factory for the backend whose ranks are all on one host and
// exchange data through shared memory. The ranks must run as the same user and
// in the same network namespace.
//
// A large allreduce or broadcast is fastest on tensors from group.allocator(),
// which peers access in place. Other tensors are copied through shared buffers.
BackendFactory ShmBackend(ShmOptions options = {});

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SHM_SHM_H_
