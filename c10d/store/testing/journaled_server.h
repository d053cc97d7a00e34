#ifndef TANDEM_C10D_STORE_TESTING_JOURNALED_SERVER_H_
#define TANDEM_C10D_STORE_TESTING_JOURNALED_SERVER_H_

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/tests/harness/process/reserved_port.h"

namespace tandem::test {

// A loopback port and a journal in a folder of its own, and a server in this
// process that can be stopped and started on them. A server does nothing to its
// journal when it stops, so Stop leaves the file as kill -9 would.
//
// Thread-compatible.
class JournaledServer {
 public:
  // Makes the folder inside `parent`. The server is not started.
  explicit JournaledServer(const std::string& parent)
      : folder_(std::filesystem::path(parent) / UniqueId()) {
    std::filesystem::create_directory(folder_);
  }
  ~JournaledServer() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  int port() const { return port_.number(); }
  const std::filesystem::path& folder() const { return folder_; }
  std::string path() const { return folder_ / "journal"; }

  // The options with which the server is started next.
  c10d::TcpStoreServerOptions& options() { return options_; }

  void Stop() { server_.reset(); }

  // Starts the server, after stopping it if it is running.
  absl::Status Restart() {
    Stop();
    auto server = c10d::TcpStoreServer::Start("127.0.0.1", port(), options_);
    if (!server.ok()) return server.status();
    server_ = *std::move(server);
    return absl::OkStatus();
  }

  std::shared_ptr<c10d::TcpStore> Connect(
      absl::Duration timeout = absl::Minutes(1)) const {
    return c10d::TcpStore::Connect(
               "127.0.0.1", port(),
               {.timeout = timeout, .connect_timeout = absl::Minutes(1)})
        .value();
  }

 private:
  const ReservedPort port_;
  const std::filesystem::path folder_;
  c10d::TcpStoreServerOptions options_ = {.journal = path()};
  std::unique_ptr<c10d::TcpStoreServer> server_;
};

}  // namespace tandem::test

#endif  // TANDEM_C10D_STORE_TESTING_JOURNALED_SERVER_H_
