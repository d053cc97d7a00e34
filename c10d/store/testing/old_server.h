#ifndef TANDEM_C10D_STORE_TESTING_OLD_SERVER_H_
#define TANDEM_C10D_STORE_TESTING_OLD_SERVER_H_

#include <atomic>
#include <memory>
#include <string>
#include <thread>

#include "tandem/c10d/store/tcp_store.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/network.h"

namespace tandem::test {

struct OldServerOptions {
  // The highest opcode that the server has. PyTorch 2.11 lacks 18, BARRIER.
  int last_opcode = 17;
  // Whether a WAIT ends when its key is created later. On PyTorch's legacy
  // server it does not, if COMPARE_SET creates the key.
  bool wakes_waiters = true;
  // Whether the server says that it allows MULTI_GET of a missing key, as only
  // Tandem's does. If not, it hangs up on that, as PyTorch's legacy server
  // does.
  bool reads_missing_keys = false;
};

// A mock of an older PyTorch store server, on loopback. It passes requests on
// to a TcpStoreServer, but hangs up on an opcode that it lacks and on an empty
// list of keys. It has a thread for each connection.
//
// Thread-safe.
class OldServer {
 public:
  explicit OldServer(OldServerOptions options = {});

  // Returns a new client of this server.
  std::shared_ptr<c10d::TcpStore> Connect() const;

  // Returns how many requests the server has hung up on.
  int refusals() const { return refusals_.load(); }

  // Returns how often the server has received bytes. A client that sends short
  // requests adds one for each round trip.
  int receives() const { return receives_.load(); }

 private:
  // Accepts and serves clients until `stop` is requested.
  void AcceptClients(const std::stop_token& stop);

  // Relays between `client` and the real server until either hangs up, a
  // request is refused or `stop` is requested.
  void Relay(const std::stop_token& stop, const Fd& client);

  // Removes the complete requests from `input`, and sends them to `upstream`.
  // Returns false if the connection must end.
  bool ForwardRequests(std::string& input, const Fd& upstream);

  const OldServerOptions options_;
  const std::unique_ptr<c10d::TcpStoreServer> server_;
  // A client of `server_`, through which the mock sees which keys exist.
  const std::shared_ptr<c10d::TcpStore> keys_;
  const TcpListener listener_;
  std::atomic<int> refusals_ = 0;
  std::atomic<int> receives_ = 0;
  std::jthread acceptor_;
};

}  // namespace tandem::test

#endif  // TANDEM_C10D_STORE_TESTING_OLD_SERVER_H_
