#ifndef TANDEM_C10D_NETWORK_OPTIONS_H_
#define TANDEM_C10D_NETWORK_OPTIONS_H_

#include <string>

namespace tandem::c10d {

// Where a rank listens for its peers. Give at most one.
//
// By default that is loopback if all ranks are on one host. Otherwise it is the
// address from which this host reaches MASTER_ADDR, or that of its own name.
struct NetworkOptions {
  std::string interface;  // As "eth0".
  std::string address;    // IPv4, IPv6 or a host name.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_NETWORK_OPTIONS_H_
