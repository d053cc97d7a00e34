// Sets up the sockets and shared mappings between the ranks of one host.

#ifndef TANDEM_C10D_SHM_CHANNEL_MESH_H_
#define TANDEM_C10D_SHM_CHANNEL_MESH_H_

#include <vector>

#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/shm/channel/peer_pool.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/memory.h"

namespace tandem::c10d::shm {

// The sockets and memory mappings that connect one rank to the other ranks on
// its host.
struct Mesh {
  struct Peer {
    // A local socket to the peer. It carries file descriptors during set-up.
    // Afterwards it serves only to detect the peer's death, as a hang-up.
    Fd socket;
    // The peer's pool: the memory behind its group.allocator().
    PeerPool pool;
  };

  // The memory that all ranks share, which holds the Channel and the Rings.
  Mapping common;
  // Indexed by rank. This rank's own entry is empty.
  std::vector<Peer> peers;
};

// Connects every pair of ranks by a local socket, and maps the shared memory.
// Rank 0 creates the common memory, of `common_bytes` zeros, and sends its file
// to all peers. Every rank sends `pool_fd`, the file of its own pool, to all
// peers. All ranks must call this; it blocks until the context's deadline at
// most.
absl::StatusOr<Mesh> ConnectMesh(BackendContext& context, size_t common_bytes,
                                 int pool_fd);

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_CHANNEL_MESH_H_
