#ifndef TANDEM_C10D_UCX_TRANSPORT_UCX_TRANSPORT_H_
#define TANDEM_C10D_UCX_TRANSPORT_UCX_TRANSPORT_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/net/failure/failure_detector.h"
#include "tandem/c10d/net/transport/transport.h"

namespace tandem::c10d::ucx {

// Creates a UCX worker, exchanges its address with every rank, and returns the
// Transport over it. It has connected to `neighbours` by then, and connects to
// any other rank at the first send. `detector` must outlive it.
//
// If `address`, on which the rank listens, is a loopback address, so is UCX's,
// unless UCX_NET_DEVICES says otherwise.
absl::StatusOr<std::unique_ptr<net::Transport>> ConnectTransport(
    BackendContext& context, const std::string& address,
    net::FailureDetector& detector, absl::Span<const int> neighbours);

}  // namespace tandem::c10d::ucx

#endif  // TANDEM_C10D_UCX_TRANSPORT_UCX_TRANSPORT_H_
