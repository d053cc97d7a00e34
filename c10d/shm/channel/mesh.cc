#include "tandem/c10d/shm/channel/mesh.h"

#include <memory>
#include <utility>

#include "tandem/c10d/net/connection/connector.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d::shm {
namespace {

// Returns a local socket to every other rank, indexed by rank. The connector
// exists only meanwhile. Its thread accepts callers while this rank makes its
// own calls, so the listener's backlog may be smaller than the group.
absl::StatusOr<std::vector<Fd>> ConnectPeersLocally(BackendContext& context) {
  std::vector<Fd> sockets(context.size());
  TANDEM_ASSIGN_OR_RETURN(
      const std::unique_ptr<net::Connector> connector,
      net::Connector::Create(context,
                             {.uses_local_sockets = true, .backend = "shm"}));
  connector->Serve(net::Channel::kControl,
                   [&](int peer, absl::StatusOr<Fd> socket) {
                     if (socket.ok()) sockets[peer] = *std::move(socket);
                   });
  std::vector<int> peers;
  for (int peer = 0; peer < context.size(); ++peer) {
    if (peer != context.rank()) peers.push_back(peer);
  }
  TANDEM_RETURN_IF_ERROR(
      connector->ConnectAll(peers, net::Channel::kControl, context.deadline()));
  // The handler must not run while `sockets` is being returned.
  connector->Stop();
  return sockets;
}

// Moves the value of `mapping` into `target`, or adds its error to `status`.
template <typename T>
void KeepMapping(absl::StatusOr<T> mapping, T& target, absl::Status& status) {
  status.Update(mapping.status());
  if (mapping.ok()) target = *std::move(mapping);
}

// Exchanges pool files with `peer`, and stores the mappings in `mesh`. Rank 0,
// the only rank on which `common_file` is open, also sends that file.
//
// A failure to map goes to `map_status`, so that the exchange with the other
// peers goes on. If it stopped, they would take this rank for lost.
//
// The kernel limits how many descriptors a user may have in flight, so a rank
// exchanges with one peer at a time. Every rank goes through its peers in
// ascending order, which cannot deadlock.
absl::Status ExchangeMemoryFiles(Deadline deadline, int pool_fd,
                                 const Fd& common_file, int peer, Mesh& mesh,
                                 absl::Status& map_status) {
  const Fd& socket = mesh.peers[peer].socket;
  TANDEM_RETURN_IF_ERROR(SendFd(socket, pool_fd, deadline));
  if (common_file.is_open()) {
    TANDEM_RETURN_IF_ERROR(SendFd(socket, common_file.get(), deadline));
  }
  TANDEM_ASSIGN_OR_RETURN(Fd file, ReceiveFd(socket, deadline));
  KeepMapping(PeerPool::Open(file.get()), mesh.peers[peer].pool, map_status);
  if (peer == 0) {
    TANDEM_ASSIGN_OR_RETURN(file, ReceiveFd(socket, deadline));
    KeepMapping(Mapping::OfFile(file.get()), mesh.common, map_status);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Mesh> ConnectMesh(BackendContext& context, size_t common_bytes,
                                 int pool_fd) {
  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          context.members());
  Mesh mesh;
  Fd common_file;
  if (context.rank() == 0) {
    TANDEM_ASSIGN_OR_RETURN(common_file,
                            CreateMemoryFile("tandem-channel", common_bytes));
    TANDEM_ASSIGN_OR_RETURN(mesh.common, Mapping::OfFile(common_file.get()));
  }
  TANDEM_ASSIGN_OR_RETURN(std::vector<Fd> sockets,
                          ConnectPeersLocally(context));
  for (Fd& socket : sockets) mesh.peers.push_back({std::move(socket)});

  absl::Status map_status;
  for (int peer = 0; peer < context.size(); ++peer) {
    if (peer == context.rank()) continue;
    TANDEM_RETURN_IF_ERROR(
        Annotate(ExchangeMemoryFiles(context.deadline(), pool_fd, common_file,
                                     peer, mesh, map_status),
                 "cannot share memory with " + members[peer].Describe()));
  }
  TANDEM_RETURN_IF_ERROR(map_status);
  if (mesh.common.size() != common_bytes) {
    return FailedPrecondition(
        "%s runs another version of Tandem: its channel has %d bytes, not %d",
        members[0].Describe(), mesh.common.size(), common_bytes);
  }
  return mesh;
}

}  // namespace tandem::c10d::shm
