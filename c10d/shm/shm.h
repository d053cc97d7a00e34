#ifndef TANDEM_C10D_SHM_SHM_H_
#define TANDEM_C10D_SHM_SHM_H_

#include <cstddef>
#include <optional>

#include "tandem/c10d/backend.h"

namespace tandem::c10d {

struct ShmOptions {
  // The most that group.allocator() can hold on this rank. Every rank maps that
  // many addresses, but no memory, for each rank. By default it is the
  // machine's memory, or less if ulimits or 16 TiB of addresses in all require
  // it.
  std::optional<size_t> pool_bytes;
};

// The backend for ranks on one host, which exchange data through shared memory.
// They must run as one user and in one network namespace.
BackendFactory ShmBackend(ShmOptions options = {});

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SHM_SHM_H_
