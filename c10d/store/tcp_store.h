#ifndef TANDEM_C10D_STORE_TCP_STORE_H_
#define TANDEM_C10D_STORE_TCP_STORE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "tandem/c10d/store/store.h"

namespace tandem::c10d {

class ConnectionPool;

struct TcpStoreOptions {
  // For each call that is given no timeout of its own.
  absl::Duration timeout = absl::Minutes(5);

  // How long to wait for the server to start. By default, `timeout`.
  std::optional<absl::Duration> connect_timeout;

  // How long a listener may accept connections without answering as a store.
  absl::Duration handshake_timeout = absl::Seconds(5);
};

// A client of a TcpStoreServer, or of PyTorch's TCPStore.
//
// A key may have 8191 bytes, and a value 8 MiB. A server that is gone gives
// Unavailable.
//
// Thread-safe.
class TcpStore final : public Store {
 public:
  // Waits for the server to start, if it has not yet.
  static absl::StatusOr<std::shared_ptr<TcpStore>> Connect(
      std::string_view host, int port, const TcpStoreOptions& options = {});

  ~TcpStore() override;

  using Store::Get;
  absl::Duration timeout() const override { return timeout_; }
  absl::Status Set(std::string_view key, std::string_view value) override;
  absl::StatusOr<std::string> Get(std::string_view key,
                                  absl::Duration timeout) override;
  absl::StatusOr<int64_t> Add(std::string_view key, int64_t amount) override;
  absl::Status Append(std::string_view key, std::string_view value) override;
  absl::StatusOr<std::string> CompareSet(std::string_view key,
                                         std::string_view expected,
                                         std::string_view desired) override;
  absl::StatusOr<bool> Check(absl::Span<const std::string> keys) override;
  absl::Status Wait(absl::Span<const std::string> keys,
                    absl::Duration timeout) override;
  absl::StatusOr<bool> Delete(std::string_view key) override;
  absl::StatusOr<std::vector<std::string>> ListKeys() override;

  // Fails all calls, those that other threads are in too, with Cancelled.
  void Close();

 private:
  class Call;

  TcpStore(std::string endpoint, absl::Duration timeout,
           std::unique_ptr<ConnectionPool> pool);

  const std::string endpoint_;  // For messages.
  const absl::Duration timeout_;
  const std::unique_ptr<ConnectionPool> pool_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_TCP_STORE_H_
