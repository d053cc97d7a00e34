#include "tandem/c10d/rendezvous/hosted_store.h"

#include <map>
#include <utility>

#include "tandem/c10d/store/client/name_lookup.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// A running server, and the groups that use it. The registry's lock guards it.
struct HostedStore::Server {
  std::string address;  // Its key in the registry.
  std::string host;     // Numeric.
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
  return ProcessSingleton<Registry>();
}

absl::StatusOr<std::unique_ptr<HostedStore>> HostedStore::Open(
    const StoreAddress& address, Deadline deadline) {
  const std::string host = address.listen_host.value_or(address.host);
  const std::string setting = absl::StrFormat(
      "%s is \"%s\"", address.listen_host ? kStoreListenAddress : "MASTER_ADDR",
      host);
  const auto hosts = ResolveWithRetries(host, deadline);
  TANDEM_RETURN_IF_ERROR(
      Annotate(hosts.status(), "cannot host a store where " + setting));
  auto hosted = OpenOnAny(*hosts, address.port);
  if (!absl::IsUnavailable(hosted.status())) return hosted;
  return Unavailable(
      "%s; %s, and if that is not an address of rank 0's host, set %s to one "
      "that is",
      hosted.status().message(), setting, kStoreListenAddress);
}

absl::StatusOr<std::unique_ptr<HostedStore>> HostedStore::OpenOnAny(
    const std::vector<std::string>& hosts, int port) {
  Registry& registry = GetRegistry();
  const MutexLock lock(registry.mutex);
  for (const std::string& host : hosts) {
    const auto running = registry.servers.find(HostPort(host, port));
    if (running != registry.servers.end()) {
      return std::unique_ptr<HostedStore>(new HostedStore(running->second));
    }
  }
  absl::Status error;
  for (const std::string& host : hosts) {
    auto listener = TcpStoreServer::Start(host, port);
    if (listener.ok()) {
      const std::string address = HostPort(host, port);
      Server& server = registry.servers[address];
      server = {address, host, *std::move(listener)};
      return std::unique_ptr<HostedStore>(new HostedStore(server));
    }
    error = listener.status();
    // Clients try the hosts in this order, and would reach whatever holds the
    // port on this one.
    if (absl::IsAlreadyExists(error)) break;
  }
  return error;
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

const std::string& HostedStore::host() const { return server_.host; }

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
