#ifndef TANDEM_C10D_RENDEZVOUS_H_
#define TANDEM_C10D_RENDEZVOUS_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/launcher_environment.h"
#include "tandem/c10d/round.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/mutex.h"

namespace tandem::c10d {

// One rank's dealings with the store: finding the others, and leaving.
//
// Rank 0 opens a Round with a fresh id and announces it under the group's name.
// The others join whichever round is announced, and believe only the outcome
// that rank 0 then writes. A round that a killed job left behind thus admits no
// one, and the next rank 0 sends its joiners on to the new one.
//
// Thread-safe once Join has returned, but for Exchange, which is for the thread
// that creates the group.
class Rendezvous final : public BackendContext {
 public:
  // See InitOptions.
  struct Options {
    Placement placement;
    absl::Duration timeout;
    std::shared_ptr<Store> store;
    std::string name;
  };

  // Returns when all ranks have arrived.
  static absl::StatusOr<std::shared_ptr<Rendezvous>> Join(
      const Options& options);

  int rank() const override { return placement_.rank; }
  absl::Span<const Member> members() const override { return members_; }
  Deadline deadline() const override { return deadline_; }
  absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view value) override;

  // The barrier that ends creation.
  absl::Status Complete();

  // Ends this rank's part; only the first call counts. `cause` is why, or OK
  // for an orderly end. Ranks that are still creating the group are told of it.
  //
  // The last rank to leave deletes the group's keys. A rank that hosts the
  // store first waits for the others, until `check_peers` fails; after an
  // error, briefly.
  absl::Status Leave(absl::Status cause,
                     absl::FunctionRef<absl::Status()> check_peers);

 private:
  explicit Rendezvous(const Options& options);

  absl::Status Meet();
  absl::Status Connect();
  absl::StatusOr<std::string> Lead();
  absl::StatusOr<std::string> Follow();
  absl::StatusOr<std::string> AwaitAnnouncement();
  absl::Status Enter(const std::string& id, int leaders_size);
  absl::Status Admit(std::string_view outcome);
  absl::Status CheckAlive(const Member& member) const;
  absl::Status LeaveStore(const absl::Status& cause,
                          absl::FunctionRef<absl::Status()> check_peers);
  Round RoundFor(std::string_view id) const;
  std::string AnnouncementKey() const { return prefix_ + "round"; }
  bool RankZeroHosts() const {
    return address_ && !address_->hosted_by_launcher;
  }

  const Placement placement_;
  const absl::Duration timeout_;
  const Deadline deadline_;
  const std::string prefix_;
  const Member self_;
  const std::string ticket_;  // A unique id, a space, and self_.

  // A published group may be closed while its creation is still at the barrier.
  Mutex leaving_;
  bool complete_ = false;

  std::optional<StoreAddress> address_;     // Unless the options gave a store.
  std::unique_ptr<TcpStoreServer> server_;  // On the rank that hosts it.
  std::shared_ptr<Store> store_;            // Null once this rank has left.
  std::optional<Round> round_;
  int gates_passed_ = 0;
  std::vector<Member> members_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_RENDEZVOUS_H_
