#ifndef TANDEM_C10D_NET_BACKEND_NETWORK_BACKEND_H_
#define TANDEM_C10D_NET_BACKEND_NETWORK_BACKEND_H_

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "tandem/c10d/algorithms/topology.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/net/failure/failure_detector.h"
#include "tandem/c10d/net/transport/transport.h"
#include "tandem/c10d/network_options.h"

namespace tandem::c10d::net {

// What sets one network backend apart from the others.
struct NetworkBackendOptions {
  std::string name;  // For Backend::name.
  NetworkOptions network;
  algorithms::Topology topology;
  // Whether ranks on one host connect by local sockets.
  bool uses_local_sockets = false;
  // How many descriptors the transport needs in order to run collectives.
  size_t descriptors = 0;
  Allocator allocator;  // For Backend::allocator.

  // Makes the transport, once the failure detector has connected. `address` is
  // the one on which this rank listens. `neighbours` are the ranks that every
  // collective uses. It may block, as a BackendFactory may.
  std::function<absl::StatusOr<std::unique_ptr<Transport>>(
      FailureDetector& detector, const std::string& address,
      absl::Span<const int> neighbours)>
      make_transport;
};

// Creates the backend that runs collectives with an Executor, and sends and
// receives with a MessageMatcher, both over a Transport. A FailureDetector
// tells it why a peer no longer answers. This is all of the tcp, hybrid, ucx
// and gloo backends but their transports.
absl::StatusOr<std::unique_ptr<Backend>> CreateNetworkBackend(
    BackendContext& context, NetworkBackendOptions options);

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_BACKEND_NETWORK_BACKEND_H_
