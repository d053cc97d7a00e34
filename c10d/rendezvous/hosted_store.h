#ifndef TANDEM_C10D_RENDEZVOUS_HOSTED_STORE_H_
#define TANDEM_C10D_RENDEZVOUS_HOSTED_STORE_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d {

// One group's handle to a store server that runs in this process. A process can
// listen on a port only once, so all its groups that meet at one address share
// a server, which stops when the last handle is destroyed.
//
// The server must outlast the other ranks' use of it. So each group that closes
// leaves a key to be waited for, and the last one to close waits for them all:
// see MarkClosing.
//
// Thread-compatible. Different handles may be used at the same time.
class HostedStore {
 public:
  // Returns a handle to this process's server for `address`, starting the
  // server if there is none. Waits until `deadline` for the name on which it is
  // to listen to resolve.
  static absl::StatusOr<std::unique_ptr<HostedStore>> Open(
      const StoreAddress& address, Deadline deadline);

  HostedStore(const HostedStore&) = delete;
  HostedStore& operator=(const HostedStore&) = delete;
  ~HostedStore();

  // Returns the numeric address on which the server listens.
  const std::string& host() const;

  // Returns a new handle to the same server, for a subgroup.
  std::unique_ptr<HostedStore> Share() const;

  // Records that this handle's group is closing and, if `key` is given, that
  // its other ranks need the store until that key is deleted. Call it at most
  // once.
  //
  // Returns nullopt if another group on this server is still open. Otherwise it
  // returns the keys that the caller must wait for: `key`, and those of earlier
  // groups for which `is_deleted` is false.
  std::optional<std::vector<std::string>> MarkClosing(
      std::optional<std::string> key,
      absl::FunctionRef<bool(const std::string&)> is_deleted);

 private:
  struct Server;
  struct Registry;

  // Returns the process's table of servers.
  static Registry& GetRegistry();

  // Returns a handle to the server on `port` of one of the numeric `hosts`. If
  // there is none, starts one on the first of them that works.
  static absl::StatusOr<std::unique_ptr<HostedStore>> OpenOnAny(
      const std::vector<std::string>& hosts, int port);

  // The caller must hold the registry's lock.
  explicit HostedStore(Server& server);

  Server& server_;
  bool closing_ = false;  // Whether MarkClosing has been called.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_RENDEZVOUS_HOSTED_STORE_H_
