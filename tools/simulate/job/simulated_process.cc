#include "tandem/tools/simulate/job/simulated_process.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "tandem/c10d/fault.h"
#include "tandem/c10d/store/prefix_store.h"
#include "tandem/core/status.h"

namespace tandem::simulate {

using c10d::Blame;

// The process's client of the real store. It stands for a TcpStore on a server
// with a journal: while the server is down or cut off, a call waits, and it
// takes effect at most once. A call that times out may or may not have.
class SimulatedProcess::StoreClient final : public c10d::PrefixStore {
 public:
  explicit StoreClient(SimulatedProcess& process)
      : PrefixStore("", process.world_.store), process_(process) {}

  absl::Status Set(std::string_view key, std::string_view value) override {
    return Call([&] { return PrefixStore::Set(key, value); });
  }
  absl::Status Append(std::string_view key, std::string_view value) override {
    return Call([&] { return PrefixStore::Append(key, value); });
  }
  absl::StatusOr<std::string> CompareSet(std::string_view key,
                                         std::string_view expected,
                                         std::string_view desired) override {
    return Call(
        [&] { return PrefixStore::CompareSet(key, expected, desired); });
  }
  absl::StatusOr<bool> Delete(std::string_view key) override {
    return Call([&] { return PrefixStore::Delete(key); });
  }
  absl::StatusOr<std::vector<std::string>> ListKeys() override {
    return Call([&]() -> absl::StatusOr<std::vector<std::string>> {
      // The table's order differs from one run of the program to the next.
      TANDEM_ASSIGN_OR_RETURN(auto keys, PrefixStore::ListKeys());
      std::ranges::sort(keys);
      return keys;
    });
  }
  // The protocol waits only for keys that exist, so this need not wait for one.
  absl::StatusOr<std::string> Get(std::string_view key,
                                  absl::Duration timeout) override {
    return Call(
        [&]() -> absl::StatusOr<std::string> {
          if (*Check({std::string(key)})) return PrefixStore::Get(key, timeout);
          return absl::DeadlineExceededError("not set");
        },
        timeout + absl::Milliseconds(500));
  }

 private:
  template <typename F>
  auto Call(F request, absl::Duration timeout = kJobTimeout)
      -> decltype(request()) {
    const absl::Duration deadline = process_.Now() + timeout;
    TANDEM_RETURN_IF_ERROR(CrossNetwork(deadline));
    auto reply = request();
    TANDEM_RETURN_IF_ERROR(CrossNetwork(deadline));
    return reply;
  }

  // Takes the time of one request or reply.
  absl::Status CrossNetwork(absl::Duration deadline) {
    World& world = process_.world_;
    process_.Sleep(world.TimeBelow(absl::Milliseconds(4)));
    const absl::Duration back_at =
        std::max(world.store_down_until, process_.state_.cut_from_store_until);
    const bool is_down = back_at > process_.Now();
    if (is_down) {
      process_.Sleep(std::clamp(deadline, process_.Now(), back_at) -
                     process_.Now());
    }
    if (!process_.is_running()) return absl::CancelledError("it has ended");
    return is_down && back_at > deadline
               ? absl::DeadlineExceededError("the store did not come back")
               : absl::OkStatus();
  }

  SimulatedProcess& process_;
};

SimulatedProcess::SimulatedProcess(World& world, ProcessState& state)
    : world_(world),
      state_(state),
      store_(std::make_unique<StoreClient>(*this)) {}

void SimulatedProcess::Sleep(absl::Duration time) {
  if (is_running()) world_.time.Sleep(time);
  while (is_running() && state_.stopped_until > Now()) {
    world_.time.Sleep(state_.stopped_until - Now());
  }
}

bool SimulatedProcess::Await(absl::Duration timeout,
                             absl::FunctionRef<bool()> is_done) {
  for (const absl::Duration start = Now(); is_running();
       Sleep(std::max((Now() - start) / 2, absl::Milliseconds(1)))) {
    if (is_done()) return true;
    if (Now() - start >= timeout) break;
  }
  return false;
}

bool SimulatedProcess::HasLeft(int rank) {
  return group().closed.contains(rank) ||
         group().processes[rank]->end_shows_at <= Now();
}

absl::Status SimulatedProcess::CheckPeers(const GroupState& group) {
  for (int rank = 0; rank < group.record.size(); ++rank) {
    const ProcessState* const process = group.processes[rank];
    if (group.closed.contains(rank) ||
        (process != nullptr && process->end_shows_at <= Now())) {
      return Blame(Unavailable("rank %d has left", rank), {rank});
    }
  }
  return absl::OkStatus();
}

std::vector<int> SimulatedProcess::CutOffRanks(const GroupState& group) {
  std::vector<int> ranks;
  for (int rank = 0; rank < group.record.size() && group.record.size() > 1;
       ++rank) {
    if (group.processes[rank]->cut_from_peers_until > Now()) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

absl::Status SimulatedProcess::FormGroup(const c10d::JobPosition& position) {
  const c10d::JobRecord& record = position.record;
  // This stands for the keys of the Rendezvous, which nothing here deletes.
  TANDEM_RETURN_IF_ERROR(store_->Append(
      "tandem/" + position.keys.GroupName(record.epoch) + "/arrivals", "."));
  GroupState& group =
      world_.groups
          .try_emplace(
              record.epoch,
              GroupState{.record = record,
                         .processes = std::vector<ProcessState*>(record.size()),
                         .entered = std::vector<int64_t>(record.size())})
          .first->second;
  if (group.record != record || group.processes[position.rank] != nullptr) {
    world_.Violate(absl::StrFormat("two groups claim the record \"%s\"",
                                   record.Serialize()));
    return absl::InternalError(world_.violation);
  }
  group.processes[position.rank] = &state_;

  // Members also see a peer die before it arrives, through their old group.
  const std::vector<int> old_ranks =
      position_ ? record.RanksIn(position_->record) : std::vector<int>();
  std::vector<int> absent;
  const bool is_decided = Await(kJobTimeout, [&] {
    if (group.has_formed || !group.failure.ok()) return true;
    group.failure = CheckPeers(group);
    absent.clear();
    for (int rank = 0; rank < record.size(); ++rank) {
      if (group.processes[rank] != nullptr) continue;
      absent.push_back(rank);
      if (position_ && old_ranks[rank] >= 0 && HasLeft(old_ranks[rank])) {
        group.failure.Update(Blame(Unavailable("a rank has left"), {rank}));
      }
    }
    if (absent.empty()) absent = CutOffRanks(group);
    group.has_formed = group.failure.ok() && absent.empty();
    return group.has_formed || !group.failure.ok();
  });
  if (!is_decided && is_running()) {
    group.failure = Blame(DeadlineExceeded("ranks did not arrive"), absent);
  }
  // The verdict comes through the store, so some ranks may miss a success.
  absl::Status status = store_->Set(
      "tandem/" + position.keys.GroupName(record.epoch) + "/verdict", "");
  if (!group.has_formed) status.Update(group.failure);
  if (std::exchange(state_.will_miss_verdict, false)) {
    state_.has_missed_verdict = true;
    status.Update(Unavailable("the reply was lost"));
  }
  if (!status.ok()) {
    if (is_running()) group.closed.insert(position.rank);
    return status;
  }
  formed_ = position;
  return absl::OkStatus();
}

void SimulatedProcess::AdoptGroup() {
  if (position_) group().closed.insert(position_->rank);
  position_ = formed_;
  state_.is_member = true;
}

absl::StatusOr<bool> SimulatedProcess::AskForJoiners(int max_size) {
  GroupState& group = this->group();
  if (!is_running()) return absl::CancelledError("it has ended");
  TANDEM_RETURN_IF_ERROR(group.failure);
  const int64_t number = ++group.entered[position_->rank];
  if (position_->rank == 0 && group.record.size() < max_size &&
      *store_->Check({position_->keys.Waiting()})) {
    group.growing.insert(number);
  }
  const bool is_final = Await(kJobTimeout, [&] {
    if (group.failure.ok() && group.completed < number &&
        std::ranges::min(group.entered) >= number &&
        CutOffRanks(group).empty()) {
      group.completed = number;
      if (group.record.epoch < world_.working_epoch) {
        world_.Violate(absl::StrFormat("epoch %d has worked after epoch %d",
                                       group.record.epoch,
                                       world_.working_epoch));
      }
      world_.working_epoch = group.record.epoch;
    }
    if (group.completed < number) group.failure.Update(CheckPeers(group));
    return group.completed >= number || !group.failure.ok();
  });
  if (!is_running()) return absl::CancelledError("it has ended");
  if (!is_final) {
    std::vector<int> late = CutOffRanks(group);
    for (int rank = 0; rank < group.record.size(); ++rank) {
      if (group.entered[rank] < number) late.push_back(rank);
    }
    group.failure.Update(Blame(DeadlineExceeded("ranks did not arrive"), late));
  }
  // A collective that all have entered may still fail on some.
  if (group.completed < number ||
      (!group.failure.ok() && world_.Below(2) == 0)) {
    return group.failure;
  }
  return group.growing.contains(number);
}

bool SimulatedProcess::Exit() {
  if (!is_running()) return false;
  state_.has_ended = true;
  state_.end_shows_at = Now();
  return true;
}

}  // namespace tandem::simulate
