#include "tandem/c10d/group/group_state.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <shared_mutex>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "tandem/core/async/user_code.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d {
namespace {

constexpr absl::Duration kMaxCloseWait = absl::Seconds(5);

// Shared by the closing threads that no caller waits for. An exiting process
// takes it for good, so that peers see those groups close and not die.
std::shared_timed_mutex& ExitLock() {
  static std::shared_timed_mutex& lock = []() -> std::shared_timed_mutex& {
    std::atexit([] {
      (void)lock.try_lock_until(
          absl::ToChronoTime(absl::Now() + kMaxCloseWait));
    });
    return *new std::shared_timed_mutex;
  }();
  return lock;
}

// The folder is checked now, when an error still costs nothing.
absl::StatusOr<std::string> TracePath(const std::string& folder,
                                      const std::string& group_id) {
  if (folder.empty()) return "";
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error || access(folder.c_str(), W_OK | X_OK) != 0) {
    const int number = error ? error.value() : errno;
    return SystemError("cannot write flight records in " + folder, number);
  }
  return std::filesystem::absolute(folder, error) /
         ("tandem-" + group_id + ".json");
}

}  // namespace

absl::StatusOr<ProcessGroup> ProcessGroup::State::Form(
    Rendezvous::Options meeting, const Settings& settings,
    const std::function<void(ProcessGroup)>& publish) {
  if (!settings.backend) return InvalidArgument("the options name no backend");
  const absl::Duration shortest = std::min(
      meeting.timeout, meeting.creation_timeout.value_or(meeting.timeout));
  if (shortest <= absl::ZeroDuration()) {
    return InvalidArgument("the timeout must be positive, not %s",
                           absl::FormatDuration(shortest));
  }
  TANDEM_ASSIGN_OR_RETURN(const std::shared_ptr<Rendezvous> rendezvous,
                          Rendezvous::Join(std::move(meeting)));
  const auto state = Create(rendezvous, settings);
  absl::Status status = state.status();
  if (status.ok() && publish) {
    status = CatchExceptions([&] {
      publish(ProcessGroup(*state));
      return absl::OkStatus();
    });
  }
  // Through the store, so that it needs nothing from the backend.
  if (status.ok()) status = rendezvous->Complete();
  if (status.ok()) return ProcessGroup(*state);
  if (state.ok()) (*state)->scheduler().Abort(status);
  rendezvous->Leave(status, absl::OkStatus).IgnoreError();
  return status;
}

absl::StatusOr<std::shared_ptr<ProcessGroup::State>>
ProcessGroup::State::Create(std::shared_ptr<Rendezvous> rendezvous,
                            const Settings& settings) {
  TANDEM_ASSIGN_OR_RETURN(
      std::string trace_path,
      TracePath(settings.flight_record_folder, rendezvous->id()));
  TANDEM_ASSIGN_OR_RETURN(
      std::unique_ptr<Backend> backend,
      CatchExceptions([&] { return settings.backend(*rendezvous); }));
  if (backend == nullptr) {
    return InvalidArgument("the backend's factory returned null");
  }
  const absl::Span<const Member> known = rendezvous->known_members();
  const bool crowded =
      !known.empty() && CoreShare(known, rendezvous->rank()) < 1;
  std::unique_ptr<State> state(
      new State(std::move(rendezvous), settings, *backend));
  TANDEM_ASSIGN_OR_RETURN(
      state->scheduler_,
      Scheduler::Start(std::move(backend),
                       {.self = state->rendezvous_->self(),
                        .timeout = state->rendezvous_->timeout(),
                        .crowded = crowded,
                        .callbacks = &state->callbacks_,
                        .trace_path = std::move(trace_path)}));
  ExitLock();  // Its handler must be in place before an exit can begin.
  return std::shared_ptr<State>(state.release(), CloseAndDelete);
}

ProcessGroup::State::State(std::shared_ptr<Rendezvous> rendezvous,
                           Settings settings, const Backend& backend)
    : rendezvous_(std::move(rendezvous)),
      settings_(std::move(settings)),
      rank_(rendezvous_->rank()),
      size_(rendezvous_->size()),
      staging_(backend) {}

Future<> ProcessGroup::State::Issue(const Request& request) {
  Ref<Work> work = scheduler_->NewWork();
  Job& job = work->job();
  job.operation.rank = rank_;
  job.operation.ranks = size_;
  absl::Status status =
      internal::HostFunctionScope::active()
          ? FailedPrecondition("a host function on a GPU may not call it")
          : Prepare(request, staging_, job);
  if (status.ok()) status = scheduler_->backend().Supports(job.operation);
  if (status.ok()) return scheduler_->Submit(std::move(work));
  return Refuse(request.kind, status, std::move(work));
}

Future<> ProcessGroup::State::Refuse(OpKind kind, const absl::Status& error,
                                     Ref<Work> work) {
  work->Release();
  if (IsCollective(kind)) {
    Prepare({.kind = OpKind::kRefused}, staging_, work->job()).IgnoreError();
    scheduler_->Submit(std::move(work));
  }
  std::string context(NameOf(kind));
  if (absl::IsUnimplemented(error)) {
    absl::StrAppendFormat(&context, " on the %s backend",
                          scheduler_->backend().name());
  }
  return Future<>(Annotate(error, context));
}

absl::Status ProcessGroup::State::Close() {
  scheduler_->Drain();
  std::call_once(close_once_, [&] {
    close_status_ = scheduler_->Close();
    close_status_.Update(rendezvous_->Leave(
        close_status_, [&] { return scheduler_->CheckPeers(); }));
  });
  return close_status_;
}

// Closing may wait for peers and for callbacks, one of which may be the caller.
// So it gets a thread of its own, which can be left to finish.
void ProcessGroup::State::CloseAndDelete(State* state) {
  const bool waits = !OnLibraryThread();
  Promise<> promise;
  const Future<> deleted = promise.future();
  auto closer = StartThread(
      "tandem-close", [state, waits, promise = std::move(promise)]() mutable {
        std::shared_lock delay_exit(ExitLock(), std::defer_lock);
        if (!waits) delay_exit.lock();
        state->Close().IgnoreError();
        delete state;
        promise.Set();
      });
  if (!closer.ok()) {
    state->scheduler_->Abort(closer.status());
    state->Close().IgnoreError();
    delete state;
  } else if (waits && deleted.WaitFor(kMaxCloseWait)) {
    closer->join();
  } else {
    closer->detach();
  }
}

}  // namespace tandem::c10d
