#ifndef TANDEM_C10D_STORE_TCP_STORE_SERVER_H_
#define TANDEM_C10D_STORE_TCP_STORE_SERVER_H_

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem::c10d {

struct TcpStoreServerOptions {
  // The most connections that the server serves at once. A client uses one for
  // each call in progress. The limit is lowered if need be, so that 128
  // descriptors of `ulimit -n` remain spare.
  int max_connections = 65536;

  // The most bytes of keys, values and queues that the server holds, counting
  // 128 bytes of overhead for each entry. Requests, replies and waits in
  // transit have a separate limit of the same size, towards which the first 128
  // KiB of each connection do not count. The server keeps to it by
  // disconnecting clients, starting with those that have stalled. The default
  // is lowered if need be, to a quarter of the memory of the host or container.
  size_t max_bytes = size_t{1} << 30;

  // The path of a file in which the server logs every write before it answers,
  // or empty for none. A server that is started with the same file and address
  // continues the store, even after kill -9. TcpStore clients then reconnect,
  // and repeat their calls without applying any twice. A missing or empty file
  // is a new store.
  std::string journal = {};

  // Whether the server also waits for the journal to reach the disk before it
  // answers, so that the store survives a loss of power.
  bool sync_journal = false;
};

// Serves a store over PyTorch's TCPStore protocol, from one thread of its own.
//
// The protocol has no authentication: whoever can connect can read and write
// every key. A client that violates the protocol or exceeds a limit is
// disconnected. If that client is a TcpStore, its call reports the reason.
//
// Thread-safe.
class TcpStoreServer {
 public:
  // Starts a server that listens on the address of `host` and nowhere else.
  // Port 0 lets the kernel choose. Returns AlreadyExists if the port is taken.
  // Returns DataLoss if the journal is damaged, and FailedPrecondition if it is
  // another kind of file, has a newer version or is in use by another server.
  static absl::StatusOr<std::unique_ptr<TcpStoreServer>> Start(
      std::string_view host = "127.0.0.1", int port = 0,
      const TcpStoreServerOptions& options = {});

  // Stops the server and closes every connection, without waiting for clients.
  virtual ~TcpStoreServer() = default;

  // Returns the port on which the server listens.
  virtual int port() const = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_TCP_STORE_SERVER_H_
