#ifndef TANDEM_C10D_NETWORK_OPTIONS_H_
#define TANDEM_C10D_NETWORK_OPTIONS_H_

#include <string>

namespace tandem::c10d {

// The address on which a rank listens for its peers. Set at most one field.
//
// If neither is set, the first interface in TANDEM_SOCKET_IFNAME is used or,
// except on nccl and for RPC, the first in GLOO_SOCKET_IFNAME. Without those,
// it is the loopback address if all ranks are on one host. Otherwise it is the
// address from which this host reaches the store's: MASTER_ADDR, or
// InitOptions::store_host. With neither, it is the address of this host's own
// name.
struct NetworkOptions {
  std::string interface;  // A network interface, such as "eth0".
  std::string address;    // An IPv4 or IPv6 address, or a host name.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_NETWORK_OPTIONS_H_
