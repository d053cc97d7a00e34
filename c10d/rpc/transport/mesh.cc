#include "tandem/c10d/rpc/transport/mesh.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/c10d/net/peer_sockets.h"
#include "tandem/c10d/rendezvous/rendezvous.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/os/socket.h"

namespace tandem::c10d::rpc::internal {
namespace {

// Exchanges every worker's name and options through the store, and fills in the
// names and the limits of `mesh`. Returns whether any worker insists on
// TCP. Fails if two workers have the same name.
absl::StatusOr<bool> ExchangeWorkerInfo(Rendezvous& rendezvous,
                                        const AgentOptions& options,
                                        Mesh& mesh) {
  const std::string name = options.name.empty()
                               ? absl::StrFormat("worker%d", mesh.rank)
                               : options.name;
  TANDEM_ASSIGN_OR_RETURN(
      const std::vector<std::string> records,
      rendezvous.Exchange(absl::StrFormat("%d %d %d %s", options.always_use_tcp,
                                          options.max_message_bytes,
                                          BacklogLimit(options), name)));
  bool wants_tcp = false;
  for (const std::string& record : records) {
    const std::vector<std::string> fields =
        absl::StrSplit(record, absl::MaxSplits(' ', 3));
    size_t message_bytes = 0;
    size_t backlog_bytes = 0;
    if (fields.size() != 4 || !absl::SimpleAtoi(fields[1], &message_bytes) ||
        !absl::SimpleAtoi(fields[2], &backlog_bytes)) {
      return DataLoss("the store holds a damaged record of rank %d",
                      mesh.names.size());
    }
    if (const auto other = std::ranges::find(mesh.names, fields[3]);
        other != mesh.names.end()) {
      return FailedPrecondition("ranks %d and %d are both named \"%s\"",
                                other - mesh.names.begin(), mesh.names.size(),
                                fields[3]);
    }
    wants_tcp |= fields[0] == "1";
    mesh.max_message_bytes = std::min(mesh.max_message_bytes, message_bytes);
    mesh.max_backlog_bytes = std::min(mesh.max_backlog_bytes, backlog_bytes);
    mesh.names.push_back(fields[3]);
  }
  return wants_tcp;
}

// Creates a pool for each open connection, all of which must be local, and
// exchanges the pools' file descriptors with the peers.
//
// The kernel limits how many descriptors a user may have in flight, so a worker
// exchanges with one peer at a time. Every worker goes through its peers in
// ascending order, which cannot deadlock.
//
// A pool takes memory only as it is used, but address space at once. So each is
// as large as the limits allow, given two pools mapped for each worker.
absl::Status ExchangePools(Mesh& mesh, Deadline deadline) {
  const size_t affordable =
      std::min({UsableMemoryBytes(), MaxFileBytes(),
                AddressBudget() / (2 * mesh.members.size())});
  const size_t bytes =
      std::max<size_t>(RoundDown(affordable, allocator::kHostPageSize), 1);
  for (size_t peer = 0; peer < mesh.connections.size(); ++peer) {
    Connection& connection = mesh.connections[peer];
    if (!connection.socket.is_open()) continue;
    TANDEM_ASSIGN_OR_RETURN(connection.own_pool,
                            allocator::SharedBacking::Create(bytes));
    TANDEM_RETURN_IF_ERROR(
        SendFd(connection.socket, connection.own_pool->fd(), deadline));
    absl::StatusOr<Fd> file = ReceiveFd(connection.socket, deadline);
    TANDEM_RETURN_IF_ERROR(
        Annotate(file.status(), mesh.members[peer].Describe()));
    TANDEM_ASSIGN_OR_RETURN(Mapping pool,
                            Mapping::OfOwnedFile(*std::move(file)));
    connection.peers_pool = std::make_shared<Mapping>(std::move(pool));
  }
  return absl::OkStatus();
}

// Builds the mesh: the local sockets and their pools, then the TCP sockets.
absl::StatusOr<Mesh> Connect(Rendezvous& rendezvous,
                             const AgentOptions& options) {
  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          rendezvous.members());
  Mesh mesh = {rendezvous.rank(),
               options.max_message_bytes,
               BacklogLimit(options),
               {members.begin(), members.end()}};
  TANDEM_ASSIGN_OR_RETURN(const bool wants_tcp,
                          ExchangeWorkerInfo(rendezvous, options, mesh));
  const auto uses_local_socket = [&](int peer) {
    return !wants_tcp && members[peer].IsLocalTo(members[mesh.rank]);
  };
  const auto uses_tcp = [&](int peer) { return !uses_local_socket(peer); };

  // Each peer takes a socket, and each local one two pools. The rest are for
  // listening and for the I/O thread.
  size_t descriptors = 4;
  for (int peer = 0; peer < rendezvous.size(); ++peer) {
    if (peer != mesh.rank) descriptors += uses_local_socket(peer) ? 3 : 1;
  }
  TANDEM_RETURN_IF_ERROR(CheckDescriptorsAvailable(
      descriptors,
      absl::StrFormat("an RPC job of %d workers", members.size())));
  TANDEM_ASSIGN_OR_RETURN(std::vector<Fd> sockets,
                          ConnectPeersLocally(rendezvous, uses_local_socket));
  for (Fd& socket : sockets) mesh.connections.push_back({std::move(socket)});
  TANDEM_RETURN_IF_ERROR(ExchangePools(mesh, rendezvous.deadline()));
  if (wants_tcp || !AreOnOneHost(members)) {
    TANDEM_ASSIGN_OR_RETURN(const std::string address,
                            ChooseAddress(rendezvous, options.network));
    TANDEM_ASSIGN_OR_RETURN(sockets,
                            ConnectPeersOverTcp(rendezvous, address, uses_tcp));
    for (size_t peer = 0; peer < sockets.size(); ++peer) {
      if (sockets[peer].is_open()) {
        mesh.connections[peer].socket = std::move(sockets[peer]);
      }
    }
  }
  return mesh;
}

}  // namespace

size_t BacklogLimit(const AgentOptions& options) {
  const size_t quarter = std::max(options.max_message_bytes, size_t{16} << 20);
  return options.max_backlog_bytes.value_or(
      4 * std::min(quarter, UsableMemoryBytes() / 16));
}

absl::Status ConnectMesh(const AgentOptions& options,
                         absl::FunctionRef<absl::Status(Mesh)> start,
                         absl::FunctionRef<bool()> has_lost_a_peer) {
  TANDEM_ASSIGN_OR_RETURN(const Placement placement,
                          ChoosePlacement(options.rank, options.size));
  TANDEM_ASSIGN_OR_RETURN(
      const std::shared_ptr<Rendezvous> rendezvous,
      Rendezvous::Join({placement, options.creation_timeout, options.store,
                        "rpc/" + options.job}));
  absl::StatusOr<Mesh> mesh = Connect(*rendezvous, options);
  absl::Status status = mesh.ok() ? start(*std::move(mesh)) : mesh.status();
  if (status.ok()) status = rendezvous->PassFinalBarrier();
  status = rendezvous->Diagnose(status);
  // If this process hosts the store, Leave waits for the other workers to
  // finish with it. This check ends that wait if one of them has gone.
  const auto check_peers = [&] {
    return status.ok() && !has_lost_a_peer() ? absl::OkStatus()
                                             : absl::UnavailableError("");
  };
  rendezvous->Leave(status, check_peers).IgnoreError();
  return status;
}

}  // namespace tandem::c10d::rpc::internal
