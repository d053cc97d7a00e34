#include "tandem/c10d/ucx/ucx.h"

#include <utility>

#include "tandem/c10d/net/backend/network_backend.h"
#include "tandem/c10d/ucx/transport/ucx_transport.h"

namespace tandem::c10d {

BackendFactory UcxBackend(NetworkOptions options) {
  return [options = std::move(options)](BackendContext& context) {
    auto topology = algorithms::Topology::Flat(context.size());
    // What UCX takes over TCP. Other fabrics take fewer.
    const size_t descriptors =
        16 + 2 * topology.NeighboursOf(context.rank()).size();
    const auto make_transport = [&](net::FailureDetector& detector,
                                    const std::string& address,
                                    absl::Span<const int> neighbours) {
      return ucx::ConnectTransport(context, address, detector, neighbours);
    };
    return net::CreateNetworkBackend(context,
                                     {.name = "ucx",
                                      .network = options,
                                      .topology = std::move(topology),
                                      .descriptors = descriptors,
                                      .make_transport = make_transport});
  };
}

}  // namespace tandem::c10d
