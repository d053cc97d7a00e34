#include "tandem/c10d/gloo/gloo.h"

#include <utility>

#include "tandem/c10d/gloo/transport/gloo_transport.h"
#include "tandem/c10d/net/backend/network_backend.h"

namespace tandem::c10d {

BackendFactory GlooBackend(NetworkOptions options) {
  return [options = std::move(options)](BackendContext& context) {
    const auto make_transport = [&](net::FailureDetector& detector,
                                    const std::string& address,
                                    absl::Span<const int> /*neighbours*/) {
      return gloo::ConnectTransport(context, address, detector);
    };
    // Gloo connects all pairs anyway. With one level, every element is reduced
    // in the order of the ranks, as on shm.
    return net::CreateNetworkBackend(
        context, {.name = "gloo",
                  .network = options,
                  .topology = algorithms::Topology::AllPairs(context.size()),
                  .descriptors = static_cast<size_t>(context.size()) + 1,
                  .make_transport = make_transport});
  };
}

}  // namespace tandem::c10d
