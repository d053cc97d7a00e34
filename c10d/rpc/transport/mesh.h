// How agents find each other, and open a connection between every pair.

#ifndef TANDEM_C10D_RPC_TRANSPORT_MESH_H_
#define TANDEM_C10D_RPC_TRANSPORT_MESH_H_

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tandem/allocator/backing/host_backing.h"
#include "tandem/c10d/member.h"
#include "tandem/c10d/rpc/agent.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/memory.h"

namespace tandem::c10d::rpc::internal {

// An established connection to one peer, from which a Link is made.
struct Connection {
  Fd socket;

  // The shared memory in which this worker allocates blobs for the peer. Null
  // over TCP.
  std::shared_ptr<allocator::SharedBacking> own_pool;

  // This worker's mapping of the peer's `own_pool`. Null over TCP.
  std::shared_ptr<Mapping> peers_pool;
};

// One worker's connections to all the others, and what it has learnt of them.
struct Mesh {
  int rank = 0;

  // The smallest values that any worker gave for these two options.
  size_t max_message_bytes = 0;
  size_t max_backlog_bytes = 0;

  // The three vectors are indexed by rank. This worker's own connection is not
  // open.
  std::vector<Member> members;
  std::vector<std::string> names;
  std::vector<Connection> connections;
};

// Returns AgentOptions::max_backlog_bytes, or its default.
size_t BacklogLimit(const AgentOptions& options);

// Meets the other workers through the store, and blocks until connected to
// each: by a local socket on this host, and otherwise by TCP. Every connection
// must present a secret from the store. On return, no socket is listening and
// the store is no longer needed.
//
// It gives the mesh to `start` before the last barrier, so an error from
// `start` reaches every worker. Once that barrier is passed, `has_lost_a_peer`
// tells the store's host when to stop waiting for the others.
absl::Status ConnectMesh(const AgentOptions& options,
                         absl::FunctionRef<absl::Status(Mesh)> start,
                         absl::FunctionRef<bool()> has_lost_a_peer);

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_TRANSPORT_MESH_H_
