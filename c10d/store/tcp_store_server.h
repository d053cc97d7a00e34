#ifndef TANDEM_C10D_STORE_TCP_STORE_SERVER_H_
#define TANDEM_C10D_STORE_TCP_STORE_SERVER_H_

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem::c10d {

// Serves a store over PyTorch's TCPStore protocol, from one thread of its own.
//
// The protocol has no authentication: whoever can connect can read and write
// every key. A client that breaks it or one of its limits is disconnected.
//
// Thread-safe.
class TcpStoreServer {
 public:
  // Listens on `host`'s address and nowhere else. Port 0 lets the kernel
  // choose. A port that is taken gives AlreadyExists.
  static absl::StatusOr<std::unique_ptr<TcpStoreServer>> Start(
      std::string_view host = "127.0.0.1", int port = 0);

  // Closes every connection at once.
  virtual ~TcpStoreServer() = default;

  virtual int port() const = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_TCP_STORE_SERVER_H_
