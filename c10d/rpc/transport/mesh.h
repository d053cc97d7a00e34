// How agents find each other and connect.

#ifndef TANDEM_C10D_RPC_TRANSPORT_MESH_H_
#define TANDEM_C10D_RPC_TRANSPORT_MESH_H_

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/allocator/backing/host_backing.h"
#include "tandem/c10d/member.h"
#include "tandem/c10d/rpc/agent.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/memory.h"

namespace tandem::c10d::rpc::internal {

struct Connection {
  Fd socket;
  // To a worker on this host: the memory that this one lends it, and the memory
  // that it lends this one.
  std::shared_ptr<allocator::SharedBacking> own_pool;
  std::shared_ptr<Mapping> peers_pool;
};

struct Mesh {
  int rank = 0;
  size_t max_message_bytes = 0;
  // By rank.
  std::vector<Member> members;
  std::vector<std::string> names;
  std::vector<Connection> connections;
};

// Every connection has shown a secret from the store. When it returns, nothing
// listens any more, and the store is no longer needed.
absl::StatusOr<Mesh> ConnectMesh(const AgentOptions& options);

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_TRANSPORT_MESH_H_
