#ifndef TANDEM_C10D_GROUP_STATE_H_
#define TANDEM_C10D_GROUP_STATE_H_

#include <functional>
#include <memory>
#include <mutex>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/process_group.h"
#include "tandem/c10d/rendezvous.h"
#include "tandem/c10d/request.h"
#include "tandem/c10d/scheduler.h"
#include "tandem/c10d/staging.h"

namespace tandem::c10d {

// What the handles of one ProcessGroup share, from its creation to its end.
//
// Thread-safe.
class ProcessGroup::State {
 public:
  // Meets the other ranks, and returns once the group is usable on all.
  static absl::StatusOr<ProcessGroup> Form(
      Rendezvous::Options meeting, const BackendFactory& backend,
      const std::function<void(ProcessGroup)>& publish);

  int rank() const { return rank_; }
  int size() const { return size_; }
  Rendezvous& rendezvous() const { return *rendezvous_; }
  Scheduler& scheduler() const { return *scheduler_; }
  const BackendFactory& backend_factory() const { return backend_factory_; }

  Future<> Issue(const Request& request);

  absl::Status Close();

 private:
  State(std::shared_ptr<Rendezvous> rendezvous, BackendFactory factory,
        const Backend& backend);

  static absl::StatusOr<std::shared_ptr<State>> Create(
      std::shared_ptr<Rendezvous> rendezvous, const BackendFactory& factory);
  static void CloseAndDelete(State* state);

  Future<> Refuse(OpKind kind, const absl::Status& error, Ref<Work> work);

  // As many callbacks as this may block at once without holding up others.
  static constexpr int kMaxCallbackThreads = 64;

  const std::shared_ptr<Rendezvous> rendezvous_;
  const BackendFactory backend_factory_;
  const int rank_;
  const int size_;
  Staging staging_;
  ThreadPool callbacks_{kMaxCallbackThreads};
  std::shared_ptr<Scheduler> scheduler_;
  std::once_flag close_once_;
  absl::Status close_status_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_GROUP_STATE_H_
