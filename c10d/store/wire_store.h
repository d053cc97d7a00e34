#ifndef TANDEM_C10D_STORE_WIRE_STORE_H_
#define TANDEM_C10D_STORE_WIRE_STORE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "tandem/c10d/store/store.h"  // IWYU pragma: export

namespace tandem::c10d {

class ConnectionPool;

// The base of TcpStore, FileStore and MemoryStore. It turns each Store call
// into requests of the TCPStore protocol. The three stores differ only in what
// answers those requests, so they behave alike.
//
// A key may have up to 8191 bytes, and a value up to 8 MiB.
//
// Thread-safe.
class WireStore : public Store {
 public:
  ~WireStore() override;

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
  absl::StatusOr<int64_t> NumKeys() override;
  absl::Status MultiSet(absl::Span<const std::string> keys,
                        absl::Span<const std::string> values) override;
  absl::StatusOr<std::vector<std::string>> MultiGet(
      absl::Span<const std::string> keys, absl::Duration timeout) override;
  absl::Status QueuePush(std::string_view name,
                         std::string_view value) override;
  absl::StatusOr<std::string> QueuePop(std::string_view name,
                                       absl::Duration timeout) override;
  absl::StatusOr<int64_t> QueueLength(std::string_view name) override;
  absl::Status Barrier(std::string_view key, int64_t size,
                       absl::Duration timeout) override;

  // Makes all later calls, and those in progress on other threads, fail with
  // Cancelled.
  void Close();

 protected:
  // `location` follows "the store" in error messages, as in "at host:29500".
  // `pool` supplies the connections on which requests are sent.
  WireStore(std::string location, absl::Duration timeout,
            std::unique_ptr<ConnectionPool> pool);

 private:
  class Call;

  // Implements Get and MultiGet. `name` is the method's name, for error
  // messages.
  absl::StatusOr<std::vector<std::string>> GetValues(
      const char* name, absl::Span<const std::string> keys,
      absl::Duration timeout);

  const std::string location_;
  const absl::Duration timeout_;
  const std::unique_ptr<ConnectionPool> pool_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_WIRE_STORE_H_
