// A socket between every pair of a group's ranks. A connection is admitted only
// with a secret that it can have got only from the store.

#ifndef TANDEM_C10D_NET_PEER_SOCKETS_H_
#define TANDEM_C10D_NET_PEER_SOCKETS_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/network_options.h"
#include "tandem/core/os/fd.h"

namespace tandem::c10d {

// The numeric address that `options` stand for.
absl::StatusOr<std::string> ChooseAddress(BackendContext& context,
                                          const NetworkOptions& options);

// The rank that a caller claims to be, if it knows the secret.
std::optional<int> ParseGreeting(const std::string& greeting,
                                 const std::string& secret);

// Which peers to connect to; all, if it is null. Both ends of a pair must
// agree.
using PeerFilter = std::function<bool(int rank)>;

// Each returns the sockets by rank. This rank's own is not open.
absl::StatusOr<std::vector<Fd>> ConnectPeersLocally(
    BackendContext& context, const PeerFilter& filter = nullptr);
absl::StatusOr<std::vector<Fd>> ConnectPeersOverTcp(
    BackendContext& context, const std::string& address,
    const PeerFilter& filter = nullptr);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_NET_PEER_SOCKETS_H_
