#ifndef TANDEM_C10D_SHM_CHANNEL_MESH_H_
#define TANDEM_C10D_SHM_CHANNEL_MESH_H_

#include <vector>

#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/memory.h"

namespace tandem::c10d::shm {

// What one rank holds of the others on its host.
struct Mesh {
  struct Peer {
    // It carries descriptors at the start. After that its only use is to hang
    // up when the peer dies.
    Fd socket;
    Mapping pool;
  };

  Mapping common;           // The same memory on all ranks.
  std::vector<Peer> peers;  // By rank. This rank's own entry is empty.
};

// Connects every pair of ranks by a local socket, and passes around the files
// of the common memory and of each rank's pool.
absl::StatusOr<Mesh> ConnectMesh(BackendContext& context, size_t common_bytes,
                                 int pool_fd);

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_CHANNEL_MESH_H_
