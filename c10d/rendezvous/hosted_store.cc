#include "tandem/c10d/rendezvous/hosted_store.h"

#include <map>
#include <utility>

#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// A running server, and the groups that use it. The registry's lock guards it.
struct HostedStore::Server {
  std::string address;  // Its key in the registry.
  std::unique_ptr<TcpStoreServer> listener;
  int handles = 0;      // How many HostedStores refer to it.
  int open_groups = 0;  // How many of those have not called MarkClosing.
  // One for each closed group whose other ranks may still need the store.
  std::vector<std::string> awaited_keys;
};

struct HostedStore::Registry {
  Mutex mutex;
  std::map<std::string, Server> servers ABSL_GUARDED_BY(mutex);
};

HostedStore::Registry& HostedStore::GetRegistry() {
  // Never destroyed, since groups may close after main has returned.
  static Registry& registry = *new Registry;
  return registry;
}

absl::StatusOr<std::unique_ptr<HostedStore>> HostedStore::Open(
    const std::string& host, int port) {
  const std::string address = HostPort(host, port);
  Registry& registry = GetRegistry();
  const MutexLock lock(registry.mutex);
  if (!registry.servers.contains(address)) {
    TANDEM_ASSIGN_OR_RETURN(auto listener, TcpStoreServer::Start(host, port));
    registry.servers[address] = {address, std::move(listener)};
  }
  return std::unique_ptr<HostedStore>(
      new HostedStore(registry.servers[address]));
}

HostedStore::HostedStore(Server& server) : server_(server) {
  ++server_.handles;
  ++server_.open_groups;
}

HostedStore::~HostedStore() {
  Registry& registry = GetRegistry();
  const MutexLock lock(registry.mutex);
  if (!closing_) --server_.open_groups;
  if (--server_.handles == 0) {
    registry.servers.erase(std::string(server_.address));
  }
}

std::unique_ptr<HostedStore> HostedStore::Share() const {
  const MutexLock lock(GetRegistry().mutex);
  return std::unique_ptr<HostedStore>(new HostedStore(server_));
}

std::optional<std::vector<std::string>> HostedStore::MarkClosing(
    std::optional<std::string> key,
    absl::FunctionRef<bool(const std::string&)> is_deleted) {
  const MutexLock lock(GetRegistry().mutex);
  closing_ = true;
  std::erase_if(server_.awaited_keys, is_deleted);
  if (key) server_.awaited_keys.push_back(*std::move(key));
  if (--server_.open_groups > 0) return std::nullopt;
  return server_.awaited_keys;
}

}  // namespace tandem::c10d
