#include "tandem/c10d/shm/mesh.h"

#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tandem/c10d/shm/channel.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"

namespace tandem::c10d::shm {
namespace {

// What a caller sends first. All greetings to one rank have the same length.
std::string Greeting(const std::string& secret, int rank) {
  return absl::StrFormat("%s %10d", secret, rank);
}

// Calls every lower rank. The connections wait in their backlogs.
absl::Status CallLowerRanks(BackendContext& context,
                            const std::vector<std::string>& addresses,
                            Mesh& mesh) {
  for (int peer = 0; peer < context.rank(); ++peer) {
    const std::pair<std::string, std::string> address =
        absl::StrSplit(addresses[peer], ' ');
    absl::StatusOr<Fd> socket = ConnectLocal(address.first);
    absl::Status status = socket.status();
    if (status.ok()) {
      status = Send(*socket, Greeting(address.second, context.rank()),
                    context.deadline());
    }
    if (!status.ok()) {
      return Unavailable("cannot reach %s: %s",
                         context.members()[peer].Describe(), status.message());
    }
    mesh.peers[peer].socket = *std::move(socket);
  }
  return absl::OkStatus();
}

// Requires that every higher rank has called and sent its greeting, so that a
// connection without one is a stranger's and need not be waited for.
absl::Status AnswerHigherRanks(BackendContext& context, const Fd& listener,
                               const std::string& secret, Mesh& mesh) {
  const Deadline now = Deadline::After(absl::ZeroDuration());
  const int ranks = static_cast<int>(mesh.peers.size());
  for (int missing = ranks - 1 - context.rank(); missing > 0;) {
    TANDEM_ASSIGN_OR_RETURN(Fd socket,
                            AcceptLocal(listener, context.deadline()));
    std::string greeting = Greeting(secret, 0);
    int peer = 0;
    if (Receive(socket, absl::MakeSpan(greeting), now).ok() &&
        greeting.starts_with(secret) &&
        absl::SimpleAtoi(greeting.substr(secret.size()), &peer) &&
        peer > context.rank() && peer < ranks &&
        !mesh.peers[peer].socket.is_open()) {
      mesh.peers[peer].socket = std::move(socket);
      --missing;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Mapping> ReceiveMapping(const Fd& socket, Deadline deadline) {
  TANDEM_ASSIGN_OR_RETURN(const Fd file, ReceiveFd(socket, deadline));
  return Mapping::OfFile(file.get());
}

// The kernel limits how many descriptors a user may have in flight, so pairs
// swap theirs one at a time. Every rank goes through its peers in ascending
// order, which cannot deadlock.
absl::Status SwapMemory(BackendContext& context, int pool_fd,
                        const Fd& channel_file, int peer, Mesh& mesh) {
  const Fd& socket = mesh.peers[peer].socket;
  TANDEM_RETURN_IF_ERROR(SendFd(socket, pool_fd, context.deadline()));
  if (channel_file.is_open()) {
    TANDEM_RETURN_IF_ERROR(
        SendFd(socket, channel_file.get(), context.deadline()));
  }
  TANDEM_ASSIGN_OR_RETURN(mesh.peers[peer].pool,
                          ReceiveMapping(socket, context.deadline()));
  if (peer == 0) {
    TANDEM_ASSIGN_OR_RETURN(mesh.channel,
                            ReceiveMapping(socket, context.deadline()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Mesh> ConnectMesh(BackendContext& context, int pool_fd) {
  const int ranks = static_cast<int>(context.members().size());
  Mesh mesh;
  mesh.peers.resize(ranks);
  Fd channel_file;
  if (context.rank() == 0) {
    TANDEM_ASSIGN_OR_RETURN(
        channel_file,
        CreateMemoryFile("tandem-channel", Channel::MemoryBytes(ranks)));
    TANDEM_ASSIGN_OR_RETURN(mesh.channel, Mapping::OfFile(channel_file.get()));
  }

  // Anyone on the host can list the name, so it does not double as the secret.
  const std::string name = "tandem/" + UniqueId();
  const std::string secret = UniqueId();
  TANDEM_ASSIGN_OR_RETURN(const Fd listener, ListenLocal(name));
  TANDEM_ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                          context.Exchange(name + " " + secret));
  TANDEM_RETURN_IF_ERROR(CallLowerRanks(context, addresses, mesh));
  TANDEM_RETURN_IF_ERROR(context.Exchange("").status());
  TANDEM_RETURN_IF_ERROR(AnswerHigherRanks(context, listener, secret, mesh));

  for (int peer = 0; peer < ranks; ++peer) {
    if (peer == context.rank()) continue;
    TANDEM_RETURN_IF_ERROR(Annotate(
        SwapMemory(context, pool_fd, channel_file, peer, mesh),
        "cannot share memory with " + context.members()[peer].Describe()));
  }
  if (mesh.channel.size() != Channel::MemoryBytes(ranks)) {
    return FailedPrecondition(
        "rank 0 runs another version of Tandem: its channel has %d bytes, not "
        "%d",
        mesh.channel.size(), Channel::MemoryBytes(ranks));
  }
  return mesh;
}

}  // namespace tandem::c10d::shm
