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
  // For each call that is given no timeout of its own.
  absl::Duration timeout = absl::Minutes(5);

  // How long to wait for the server to start. By default, `timeout`.
  std::optional<absl::Duration> connect_timeout;

  // How long a listener may accept connections without answering as a store.
  absl::Duration handshake_timeout = absl::Seconds(5);

  // Counts this client among the workers for which a PyTorch process that hosts
  // the store waits. Set it on one client of each rank.
  bool counts_as_worker = false;
};

// A client of a TcpStoreServer, or of PyTorch's TCPStore.
//
// A server that is gone gives Unavailable.
//
// Thread-safe.
class TcpStore final : public WireStore {
 public:
  // Waits for the server to start, if it has not yet.
  static absl::StatusOr<std::shared_ptr<TcpStore>> Connect(
      std::string_view host, int port, const TcpStoreOptions& options = {});

 private:
  using WireStore::WireStore;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_TCP_STORE_H_
