// Chooses the address on which a rank listens for its peers.

#ifndef TANDEM_C10D_NET_CONNECTION_ADDRESS_H_
#define TANDEM_C10D_NET_CONNECTION_ADDRESS_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/network_options.h"

namespace tandem::c10d::net {

// The environment variables that name an interface, in order of precedence: for
// the backends that took over from gloo, and for everything else.
inline constexpr const char* kBackendVariables[] = {"TANDEM_SOCKET_IFNAME",
                                                    "GLOO_SOCKET_IFNAME"};
inline constexpr const char* kOwnVariable[] = {"TANDEM_SOCKET_IFNAME"};

// Returns the numeric address that `options` stand for. If they are empty, the
// first of `variables` that is set gives a list of interfaces, of which the
// first is used. Failing that, the default of NetworkOptions applies.
absl::StatusOr<std::string> ChooseAddress(
    BackendContext& context, const NetworkOptions& options,
    absl::Span<const char* const> variables = kOwnVariable);

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_CONNECTION_ADDRESS_H_
