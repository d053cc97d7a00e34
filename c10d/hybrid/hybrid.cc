#include "tandem/c10d/hybrid/hybrid.h"

#include <algorithm>
#include <bit>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/c10d/hybrid/ring/ring_stream.h"
#include "tandem/c10d/net/backend/network_backend.h"
#include "tandem/c10d/net/transport/stream_transport.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// Returns the number of each rank's host. Hosts are numbered from 0, in the
// order of their lowest ranks.
std::vector<int> NumberHosts(absl::Span<const Member> members) {
  std::map<std::pair<std::string, std::string>, int> numbers;
  std::vector<int> host_of;
  for (const Member& member : members) {
    const auto next = static_cast<int>(numbers.size());
    host_of.push_back(
        numbers.try_emplace({member.kernel_id, member.network_id}, next)
            .first->second);
  }
  return host_of;
}

// Returns the size of a ring on a host with `local_ranks`. A rank's rings for
// collectives take about 4 MiB together, within limits.
size_t RingBytes(size_t local_ranks) {
  return std::bit_floor(std::clamp((size_t{4} << 20) / local_ranks,
                                   size_t{64} << 10, size_t{512} << 10));
}

absl::StatusOr<std::unique_ptr<Backend>> CreateHybrid(
    const NetworkOptions& network, const ShmOptions& shm,
    BackendContext& context) {
  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          context.members());
  const std::vector<int> host_of = NumberHosts(members);
  const size_t ring_bytes =
      RingBytes(std::ranges::count(host_of, host_of[context.rank()]));
  auto topology = algorithms::Topology::ByHost(host_of);
  // A socket for each neighbour, and one for a ring's memory.
  const size_t descriptors = topology.NeighboursOf(context.rank()).size() + 1;
  TANDEM_ASSIGN_OR_RETURN(
      const Allocator allocator,
      allocator::CachingAllocator::Create(
          Device::Cpu(), {.limit_bytes = shm.pool_bytes,
                          .allocator_for_results = Allocator()}));

  const auto make_transport = [&](net::FailureDetector& detector,
                                  const std::string& /*address*/,
                                  absl::Span<const int> neighbours) {
    const auto make_stream = [&connector = detector.connector(), ring_bytes](
                                 int peer, Fd socket) {
      if (!connector.IsLocal(peer)) return net::NewTcpStream(std::move(socket));
      return hybrid::NewRingStream(std::move(socket), ring_bytes);
    };
    return net::ConnectStreamTransport(detector, neighbours, context.deadline(),
                                       make_stream);
  };
  return net::CreateNetworkBackend(context, {.name = "hybrid",
                                             .network = network,
                                             .topology = std::move(topology),
                                             .uses_local_sockets = true,
                                             .descriptors = descriptors,
                                             .allocator = allocator,
                                             .make_transport = make_transport});
}

}  // namespace

BackendFactory HybridBackend(NetworkOptions network, ShmOptions shm) {
  return [network = std::move(network), shm](BackendContext& context) {
    return CreateHybrid(network, shm, context);
  };
}

}  // namespace tandem::c10d
