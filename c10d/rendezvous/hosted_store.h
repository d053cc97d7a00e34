#ifndef TANDEM_C10D_RENDEZVOUS_HOSTED_STORE_H_
#define TANDEM_C10D_RENDEZVOUS_HOSTED_STORE_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace tandem::c10d {

// One group's hold on a store that this process serves. A process can listen on
// a port only once, so all its groups that meet there share the server, which
// ends with the last hold.
//
// Thread-compatible, and different holds may be used at once.
class HostedStore {
 public:
  static absl::StatusOr<std::unique_ptr<HostedStore>> Open(
      const std::string& host, int port);

  HostedStore(const HostedStore&) = delete;
  HostedStore& operator=(const HostedStore&) = delete;
  ~HostedStore();

  std::unique_ptr<HostedStore> Share() const;

  // Says that this group is closing, and that its other ranks need the store
  // until `key` is deleted, if there is one. The process's last open group is
  // to wait for all, and gets the keys that are still there; any other gets
  // nothing.
  std::optional<std::vector<std::string>> Depart(
      std::optional<std::string> key,
      absl::FunctionRef<bool(const std::string&)> is_deleted);

 private:
  struct Server;
  struct Registry;

  static Registry& TheRegistry();

  explicit HostedStore(Server& server);

  Server& server_;
  bool departed_ = false;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_RENDEZVOUS_HOSTED_STORE_H_
