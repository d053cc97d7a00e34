#include "tandem/tools/simulate/job/simulated_job.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "tandem/c10d/job/membership.h"
#include "tandem/core/status.h"
#include "tandem/tools/simulate/job/simulated_process.h"
#include "tandem/tools/simulate/job/world.h"

namespace tandem::simulate {
namespace {

// A job that has not settled after this much virtual time has hung.
constexpr absl::Duration kHangTime = absl::Minutes(5);

enum class Fault {
  kKill,
  kKillAndMissVerdict,  // Another process misses that of the next group.
  kStop,
  kStoreRestart,
  kCutFromStore,
  kCutFromPeers,
  kCutFromAll,
  kHostVanishes,  // The last, since it is never brief.
  kCount,
};

// The launcher, the ranks' program and the faults of one run.
class SimulatedJob {
 public:
  SimulatedJob(uint32_t seed, JobTotals& totals)
      : world_(seed), totals_(totals) {}

  std::string Run() {
    for (int rank = 0; rank < size_; ++rank) StartProcess(rank);
    if (world_.Below(4) == 0) StartProcess(std::nullopt);  // A spare.
    world_.time.Spawn(absl::ZeroDuration(), [this] { Direct(); });
    world_.time.Run();
    ++totals_.jobs;
    totals_.epochs += world_.groups.rbegin()->first;
    return world_.violation;
  }

 private:
  absl::Duration now() const { return world_.time.now(); }

  // Starts a process as `rank` of the first group, or else as a joiner. When it
  // ends, another is started to replace it.
  void StartProcess(std::optional<int> rank) {
    const absl::Duration delay =
        rank ? absl::ZeroDuration() : world_.TimeBelow(absl::Milliseconds(500));
    world_.time.Spawn(delay, [this, rank] {
      ProcessState& state = world_.processes.emplace_back();
      SimulatedProcess process(world_, state);
      const absl::Status error = RunRank(process, rank);
      if (process.Exit() && state.is_member && !state.has_missed_verdict &&
          are_faults_brief_) {
        world_.Violate("a healthy member was lost: " + error.ToString());
      }
      if (!world_.is_over) StartProcess(std::nullopt);
    });
  }

  // The program of every process, which returns only with an error.
  absl::Status RunRank(SimulatedProcess& process, std::optional<int> rank) {
    if (rank) {
      TANDEM_RETURN_IF_ERROR(
          process.FormGroup({keys_, c10d::JobRecord::First(size_), *rank}));
    } else {
      TANDEM_RETURN_IF_ERROR(
          JoinJob(process, keys_.name,
                  absl::StrFormat("joiner%d", world_.processes.size()),
                  2 * kJobTimeout));
      ++totals_.joins;
    }
    process.AdoptGroup();
    while (true) {
      process.Sleep(absl::Milliseconds(5) +
                    world_.TimeBelow(absl::Milliseconds(50)));
      const absl::StatusOr<bool> grows = process.AskForJoiners(size_);
      if (grows.ok() && !*grows) continue;
      const c10d::JobPosition from = process.position();
      TANDEM_RETURN_IF_ERROR(ChangeEpoch(process, from,
                                         {.cause = grows.status(),
                                          .timeout = kJobTimeout,
                                          .max_size = grows.ok() ? size_ : 0}));
      process.AdoptGroup();
    }
  }

  // Injects the faults, waits for the job to settle, and ends the run.
  void Direct() {
    Settle();
    for (int left = 1 + world_.Below(5); left > 0; --left) {
      InjectFault();
      world_.time.Sleep(world_.TimeBelow(are_faults_brief_ ? absl::Seconds(1)
                                                           : 2 * kJobTimeout));
    }
    if (Settle()) {
      // A process that was left out may write a key after the last deletion,
      // so have the job regroup once more.
      world_.groups.at(world_.working_epoch).failure = Cancelled("regroup");
      if (Settle()) CheckKeys();
    }
    world_.is_over = true;
  }

  void InjectFault() {
    std::vector<ProcessState*> living;
    for (ProcessState& process : world_.processes) {
      if (!process.has_ended) living.push_back(&process);
    }
    if (living.empty()) return;
    ++totals_.faults;
    ProcessState& victim = *living[world_.Below(living.size())];
    const absl::Duration until =
        now() + world_.TimeBelow(are_faults_brief_ ? absl::Milliseconds(400)
                                                   : 8 * kJobTimeout);
    faults_end_at_ = std::max(faults_end_at_, until);
    const auto fault = static_cast<Fault>(world_.Below(static_cast<size_t>(
        are_faults_brief_ ? Fault::kHostVanishes : Fault::kCount)));
    if (fault <= Fault::kKillAndMissVerdict || fault == Fault::kHostVanishes) {
      victim.has_ended = true;
      victim.end_shows_at = fault == Fault::kHostVanishes ? until : now();
    }
    if (fault == Fault::kKillAndMissVerdict) {
      living[world_.Below(living.size())]->will_miss_verdict = true;
    }
    if (fault == Fault::kStop) victim.stopped_until = until;
    if (fault == Fault::kStoreRestart) world_.store_down_until = until;
    if (fault == Fault::kCutFromStore || fault == Fault::kCutFromAll) {
      victim.cut_from_store_until = until;
    }
    if (fault == Fault::kCutFromPeers || fault == Fault::kCutFromAll) {
      victim.cut_from_peers_until = until;
    }
  }

  // Waits until the faults are over, and the job works at full size with no
  // other member alive. Returns false if it is lost or has hung instead.
  bool Settle() {
    world_.time.Sleep(std::max(faults_end_at_ - now(), absl::ZeroDuration()));
    const int64_t first_epoch = world_.working_epoch;
    const int64_t first_count =
        world_.groups.empty() ? 0 : world_.groups.at(first_epoch).completed;
    while (!world_.is_over) {
      world_.time.Sleep(absl::Milliseconds(20));
      const int64_t members = std::ranges::count_if(
          world_.processes,
          [](const ProcessState& it) { return it.is_member && !it.has_ended; });
      const GroupState& group = world_.groups.at(world_.working_epoch);
      const int64_t steps =
          group.completed -
          (world_.working_epoch == first_epoch ? first_count : 0);
      if (group.record.size() == size_ && members == size_ && steps >= 2) {
        return true;
      }
      if (members == 0 && group.completed > 0) {
        ++totals_.lost;
        return false;
      }
      if (now() > kHangTime) world_.Violate("the job has hung");
    }
    return false;
  }

  void CheckKeys() {
    const std::string current = keys_.GroupName(world_.working_epoch) + "/";
    for (const std::string& key :
         world_.store->ListKeys().value_or(std::vector<std::string>())) {
      if (key.find(current) == std::string::npos &&
          !key.ends_with(keys_.Record()) && !key.ends_with(keys_.Waiting()) &&
          !key.ends_with(keys_.Invitation())) {
        world_.Violate("the store still holds " + key);
      }
    }
  }

  World world_;
  JobTotals& totals_;
  const c10d::JobKeys keys_ = {"default", "job"};
  const int size_ = 2 + world_.Below(5);
  // Whether every fault is a kill, or ends well within the job's timeouts.
  const bool are_faults_brief_ = world_.Below(2) == 0;
  absl::Duration faults_end_at_;
};

}  // namespace

std::string RunJob(uint32_t seed, JobTotals& totals) {
  return SimulatedJob(seed, totals).Run();
}

}  // namespace tandem::simulate
