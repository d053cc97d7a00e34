#ifndef TANDEM_C10D_GLOO_TRANSPORT_GLOO_TRANSPORT_H_
#define TANDEM_C10D_GLOO_TRANSPORT_GLOO_TRANSPORT_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/net/failure/failure_detector.h"
#include "tandem/c10d/net/transport/transport.h"

namespace tandem::c10d::gloo {

// Connects to every peer through Gloo, listening on `address`, and returns the
// Transport over those connections. `detector` must outlive it.
absl::StatusOr<std::unique_ptr<net::Transport>> ConnectTransport(
    BackendContext& context, const std::string& address,
    net::FailureDetector& detector);

}  // namespace tandem::c10d::gloo

#endif  // TANDEM_C10D_GLOO_TRANSPORT_GLOO_TRANSPORT_H_
