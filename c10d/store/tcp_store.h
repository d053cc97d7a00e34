#ifndef TANDEM_C10D_STORE_TCP_STORE_H_
#define TANDEM_C10D_STORE_TCP_STORE_H_

#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/c10d/store/wire_store.h"  // IWYU pragma: export

namespace tandem::c10d {

struct TcpStoreOptions {
  // The timeout for each call that is given none of its own.
  absl::Duration timeout = absl::Minutes(5);

  // How long Connect waits for the server to start. The default is `timeout`.
  std::optional<absl::Duration> connect_timeout;

  // How long a listener may accept connections without answering as a store,
  // before Connect concludes that another program has the port.
  absl::Duration handshake_timeout = absl::Seconds(5);

  // Whether this client registers as a worker. A PyTorch process that hosts the
  // store waits until all its workers have registered. Set this on exactly one
  // client of each rank.
  bool counts_as_worker = false;
};

// A client of a TcpStoreServer, or of PyTorch's TCPStore server. Calls return
// Unavailable if the server has gone.
//
// If the server has a journal, a call instead reconnects and repeats itself,
// and no write is applied twice. It returns DeadlineExceeded if the server does
// not come back within the call's timeout, Unavailable if it comes back without
// its journal, and Unknown if it has forgotten what became of the write.
//
// Thread-safe.
class TcpStore final : public WireStore {
 public:
  // Connects to the server, and waits if need be for `host` to resolve and for
  // the server to start. Whitespace around `host`, and brackets around an IPv6
  // address, are ignored. Returns DeadlineExceeded if no store answers in time,
  // and FailedPrecondition if the listener at that port is not a store.
  static absl::StatusOr<std::shared_ptr<TcpStore>> Connect(
      std::string_view host, int port, const TcpStoreOptions& options = {});

 private:
  using WireStore::WireStore;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_TCP_STORE_H_
