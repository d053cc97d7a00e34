// Runs the cases of method.h on Tandem's TCP store, and times its journal.

#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>

#include "c10d/store/benchmark/method.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/os/unique_id.h"

namespace tandem::c10d {
namespace {

void ThrowUnlessOk(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

// Adapts TcpStoreServer and TcpStore to the `Library` interface of method.h.
struct TandemLibrary {
  struct Client {
    void Set(const std::string& key, const std::string& value) const {
      ThrowUnlessOk(store->Set(key, value));
    }
    std::string Get(const std::string& key) const {
      return store->Get(key).value();
    }
    void Barrier(const std::string& key, int64_t size) const {
      ThrowUnlessOk(store->Barrier(key, size, store->timeout()));
    }

    std::shared_ptr<TcpStore> store;
  };

  Client Connect() const {
    return {TcpStore::Connect("127.0.0.1", server->port()).value()};
  }

  std::unique_ptr<TcpStoreServer> server =
      TcpStoreServer::Start("127.0.0.1").value();
};

[[maybe_unused]] const bool registered = RegisterStoreCases<TandemLibrary>();

// Times one client's Add. The argument is 0 for a server with no journal, 1 for
// one with a journal in the temporary folder, and 2 for one that syncs it.
void Add(benchmark::State& state) {
  const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / UniqueId();
  create_directory(folder);
  const auto server =
      TcpStoreServer::Start(
          "127.0.0.1", 0,
          {.journal = state.range(0) > 0 ? folder / "journal" : "",
           .sync_journal = state.range(0) == 2})
          .value();
  const auto store = TcpStore::Connect("127.0.0.1", server->port()).value();
  for (auto iteration : state) ThrowUnlessOk(store->Add("key", 1).status());
  remove_all(folder);
}
BENCHMARK(Add)->DenseRange(0, 2)->UseRealTime();

}  // namespace
}  // namespace tandem::c10d
