#ifndef TANDEM_C10D_GROUP_GROUP_STATE_H_
#define TANDEM_C10D_GROUP_GROUP_STATE_H_

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/process_group.h"
#include "tandem/c10d/rendezvous/rendezvous.h"
#include "tandem/c10d/schedule/request.h"
#include "tandem/c10d/schedule/scheduler.h"
#include "tandem/c10d/schedule/staging.h"

namespace tandem::c10d {

// What the handles of one ProcessGroup share, from its creation to its end.
//
// Thread-safe.
class ProcessGroup::State {
 public:
  struct Settings {
    BackendFactory backend;
    std::string flight_record_folder;
    std::vector<int> parent_ranks;
  };

  // Meets the other ranks, and returns once the group is usable on all.
  static absl::StatusOr<ProcessGroup> Form(
      Rendezvous::Options meeting, const Settings& settings,
      const std::function<void(ProcessGroup)>& publish);

  // `ranks` are valid, and this is among them.
  absl::StatusOr<ProcessGroup> FormSubgroup(
      absl::Span<const int> ranks, const SubgroupOptions& options,
      std::optional<absl::Duration> patience = {},
      std::function<bool(int)> has_left = {});
  absl::StatusOr<ProcessGroup> Regroup(const RegroupOptions& options);

  int rank() const { return rank_; }
  int size() const { return size_; }
  Rendezvous& rendezvous() const { return *rendezvous_; }
  Scheduler& scheduler() const { return *scheduler_; }
  const Settings& settings() const { return settings_; }

  Future<> Issue(const Request& request);

  absl::Status Close();

 private:
  State(std::shared_ptr<Rendezvous> rendezvous, Settings settings,
        const Backend& backend);

  static absl::StatusOr<std::shared_ptr<State>> Create(
      std::shared_ptr<Rendezvous> rendezvous, const Settings& settings);
  static void CloseAndDelete(State* state);

  Future<> Refuse(OpKind kind, const absl::Status& error, Ref<Work> work);

  // As many callbacks as this may block at once without holding up others.
  static constexpr int kMaxCallbackThreads = 64;

  const std::shared_ptr<Rendezvous> rendezvous_;
  const Settings settings_;
  const int rank_;
  const int size_;
  Staging staging_;
  ThreadPool callbacks_{kMaxCallbackThreads};
  std::shared_ptr<Scheduler> scheduler_;
  std::atomic_flag regrouping_;
  std::once_flag close_once_;
  absl::Status close_status_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_GROUP_GROUP_STATE_H_
