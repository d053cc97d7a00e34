#ifndef TANDEM_C10D_STORE_TCP_STORE_SERVER_H_
#define TANDEM_C10D_STORE_TCP_STORE_SERVER_H_

#include <cstddef>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem::c10d {

struct TcpStoreServerOptions {
  // It is less if `ulimit -n` leaves fewer descriptors, 128 aside. A client has
  // one for each call in progress.
  int max_connections = 65536;

  // For keys, values and queues, with 128 bytes more for each. Requests and
  // replies on their way may take as much again, beyond 128 KiB for each
  // connection.
  size_t max_bytes = size_t{1} << 30;
};

// Serves a store over PyTorch's TCPStore protocol, from one thread of its own.
//
// The protocol has no authentication: whoever can connect can read and write
// every key. A client that breaks it or one of its limits is disconnected, and
// a TcpStore then reports the reason.
//
// Thread-safe.
class TcpStoreServer {
 public:
  // Listens on `host`'s address and nowhere else. Port 0 lets the kernel
  // choose. A port that is taken gives AlreadyExists.
  static absl::StatusOr<std::unique_ptr<TcpStoreServer>> Start(
      std::string_view host = "127.0.0.1", int port = 0,
      const TcpStoreServerOptions& options = {});

  // Closes every connection at once.
  virtual ~TcpStoreServer() = default;

  virtual int port() const = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_TCP_STORE_SERVER_H_
