#ifndef TANDEM_C10D_RENDEZVOUS_RENDEZVOUS_H_
#define TANDEM_C10D_RENDEZVOUS_RENDEZVOUS_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/c10d/rendezvous/attempt.h"
#include "tandem/c10d/rendezvous/hosted_store.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// One rank's dealings with the store: finding the others, and leaving.
//
// Rank 0 opens a RendezvousAttempt with a fresh id and announces it under the
// group's name. The others join whichever round is announced, and believe only
// the outcome that rank 0 then writes. A round that a killed job left behind
// thus admits no one, and the next rank 0 sends its joiners on to the new one.
//
// Thread-safe once Join has returned, but for Exchange and store, which are for
// the thread that creates the group.
class Rendezvous final : public BackendContext {
 public:
  // See InitOptions.
  struct Options {
    Placement placement;
    absl::Duration timeout;
    std::shared_ptr<Store> store;
    std::string name;
    std::optional<absl::Duration> creation_timeout;

    // What a subgroup inherits.
    std::optional<std::string> store_host;
    std::unique_ptr<HostedStore> hosted;
    // If they are known, a death need not be waited out.
    std::vector<Member> expected;

    // For Regroup. Neither passes on to subgroups.
    std::optional<absl::Duration> patience;  // In place of creation_timeout.
    std::function<bool(int rank)> has_left;
  };

  // Returns when all ranks have arrived.
  static absl::StatusOr<std::shared_ptr<Rendezvous>> Join(Options options);

  int rank() const override { return placement_.rank; }
  int size() const override { return placement_.size; }
  absl::StatusOr<absl::Span<const Member>> members() override;
  Deadline deadline() const override { return deadline_; }
  absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view value) override;
  std::shared_ptr<Store> store() const override;
  std::optional<std::string> store_host() const override { return store_host_; }

  absl::Duration timeout() const { return timeout_; }
  const std::string& id() const { return round_id_; }
  const Member& self() const { return self_; }

  // Empty unless members() has been called. Reading them all on every rank
  // would cost the store the square of their number.
  absl::Span<const Member> known_members();

  // For a group whose `name` no other subgroup of this one is being created
  // with.
  absl::StatusOr<Options> ForSubgroup(absl::Span<const int> ranks,
                                      std::string_view name);

  // Keys that belong to this group, for one `purpose`.
  absl::StatusOr<std::shared_ptr<Store>> KeysFor(std::string_view purpose);

  // Fails unless the store answers in time, and is the one that the group met
  // at.
  absl::Status CheckStore(absl::Duration timeout);

  // The barrier that ends creation.
  absl::Status Complete();

  // Ends this rank's part; only the first call counts. `cause` is why, or OK
  // for an orderly end. Ranks that are still creating the group are told of it.
  //
  // The last rank to leave deletes the group's keys. The last group of a
  // process that hosts the store then waits for the others, until `check_peers`
  // fails; after an error, briefly.
  absl::Status Leave(absl::Status cause,
                     absl::FunctionRef<absl::Status()> check_peers);

 private:
  explicit Rendezvous(Options options);

  absl::Status Meet();
  absl::Status Connect();
  absl::StatusOr<std::string> Lead();
  absl::StatusOr<std::string> Follow();
  absl::StatusOr<std::string> AwaitAnnouncement();
  absl::Status Enter(const std::string& id, int leaders_size);
  absl::Status CheckOwners() const;
  absl::Status PassGate(std::string_view value);
  absl::Status CheckAlive(absl::Span<const Member> members) const;
  absl::StatusOr<std::string> AwaitOutcome();
  void LeaveRound(const absl::Status& cause);
  absl::Status AwaitOthers(const absl::Status& cause,
                           absl::FunctionRef<absl::Status()> check_peers);
  RendezvousAttempt RoundFor(std::string_view id) const;
  std::string AnnouncementKey() const { return prefix_ + "round"; }
  std::string OwnersKey() const { return prefix_ + "owners"; }
  bool RankZeroHosts() const {
    return address_ && !address_->hosted_by_launcher;
  }

  const Placement placement_;
  const absl::Duration timeout_;
  const absl::Duration creation_timeout_of_subgroups_;
  const absl::Duration creation_timeout_;
  const Deadline deadline_;
  const std::vector<Member> expected_;
  const std::function<bool(int rank)> has_left_;
  const std::string prefix_;
  const Member self_;
  const std::string ticket_;  // A unique id, a space, and self_.

  // A published group may be closed while its creation is still at the barrier.
  Mutex leaving_;
  bool complete_ = false;

  // Once Join has returned, only Leave changes these, under both locks.
  Mutex mutex_ ABSL_ACQUIRED_AFTER(leaving_);
  std::unique_ptr<HostedStore> hosted_;  // In the process that hosts the store.
  std::shared_ptr<Store> store_;         // Null once this rank has left.
  std::optional<RendezvousAttempt> round_;

  std::optional<StoreAddress> address_;  // Unless the options gave a store.
  std::optional<std::string> store_host_;
  std::string round_id_;
  absl::Status conflict_;  // Why this process does not belong in that round.
  int gates_passed_ = 0;
  std::vector<Member> members_ ABSL_GUARDED_BY(mutex_);  // Set once.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_RENDEZVOUS_RENDEZVOUS_H_
