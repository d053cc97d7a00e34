#include "tandem/c10d/tcp/tcp.h"

#include <utility>

#include "tandem/c10d/net/backend/network_backend.h"
#include "tandem/c10d/net/transport/stream_transport.h"

namespace tandem::c10d {

BackendFactory TcpBackend(NetworkOptions options) {
  return [options = std::move(options)](BackendContext& context) {
    auto topology = algorithms::Topology::Flat(context.size());
    const size_t neighbours = topology.NeighboursOf(context.rank()).size();
    const auto make_transport = [&](net::FailureDetector& detector,
                                    const std::string& /*address*/,
                                    absl::Span<const int> peers) {
      return net::ConnectStreamTransport(
          detector, peers, context.deadline(), [](int /*peer*/, Fd socket) {
            return net::NewTcpStream(std::move(socket));
          });
    };
    return net::CreateNetworkBackend(context,
                                     {.name = "tcp",
                                      .network = options,
                                      .topology = std::move(topology),
                                      .descriptors = neighbours,
                                      .make_transport = make_transport});
  };
}

}  // namespace tandem::c10d
