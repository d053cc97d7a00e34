#include "tandem/c10d/group/group_state.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <thread>
#include <utility>

#include "tandem/core/async/user_code.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/exit_delay.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d {
namespace {

// How long dropping a group's last handle waits for the group to close.
constexpr absl::Duration kMaxCloseWait = absl::Seconds(5);

// Returns the path of the trace file for a group's flight records, or "" if
// `folder` is empty. It creates the folder and checks that it is writable, so
// that a mistake shows at the group's creation and not when the group fails.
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

absl::Status RunOnGroupDevice(
    const ProcessGroup& group, const Tensor& numbers,
    absl::FunctionRef<absl::Status(const Tensor&)> collective) {
  const Allocator allocator = group.allocator();
  if (allocator.device().is_cpu()) return collective(numbers);
  TANDEM_ASSIGN_OR_RETURN(
      const Tensor copy,
      Tensor::Empty(numbers.shape(), numbers.dtype(), allocator));
  const Stream stream = copy.storage().stream();
  TANDEM_RETURN_IF_ERROR(copy.CopyFrom(numbers, stream).Wait());
  TANDEM_RETURN_IF_ERROR(collective(copy));
  return numbers.CopyFrom(copy, stream).Wait();
}

absl::Status ProcessGroup::State::CheckSettings(
    const Rendezvous::Options& options, const Settings& settings) {
  if (!settings.backend) return InvalidArgument("the options name no backend");
  return CheckTimeout(std::min(
      options.timeout, options.creation_timeout.value_or(options.timeout)));
}

absl::StatusOr<ProcessGroup> ProcessGroup::State::Form(
    Rendezvous::Options rendezvous_options, const Settings& settings,
    const std::function<void(ProcessGroup)>& publish) {
  TANDEM_RETURN_IF_ERROR(CheckSettings(rendezvous_options, settings));
  TANDEM_ASSIGN_OR_RETURN(const std::shared_ptr<Rendezvous> rendezvous,
                          Rendezvous::Join(std::move(rendezvous_options)));
  const auto state = Create(rendezvous, settings);
  absl::Status status = state.status();
  if (status.ok() && publish) {
    status = CatchExceptions([&] {
      publish(ProcessGroup(*state));
      return absl::OkStatus();
    });
  }
  // This barrier goes through the store, so it needs nothing from the backend.
  if (status.ok()) status = rendezvous->PassFinalBarrier();
  if (status.ok()) return ProcessGroup(*state);
  status = rendezvous->Diagnose(status);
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
  const bool oversubscribed =
      !known.empty() && CoreShare(known, rendezvous->rank()) < 1;
  const bool is_short_of_quota =
      oversubscribed && QuotaShare(known, rendezvous->rank()) < 1;
  std::unique_ptr<State> state(
      new State(std::move(rendezvous), settings, *backend));
  // Later on, nobody could be told that a thread was refused.
  TANDEM_RETURN_IF_ERROR(state->callbacks_.StartFirstThread());
  TANDEM_ASSIGN_OR_RETURN(
      state->scheduler_,
      Scheduler::Start(std::move(backend),
                       {.self = state->rendezvous_->self(),
                        .timeout = state->rendezvous_->timeout(),
                        .oversubscribed = oversubscribed,
                        .callbacks = &state->callbacks_,
                        .trace_path = std::move(trace_path),
                        .is_short_of_quota = is_short_of_quota,
                        .ranks = state->size_}));
  // The handler must be in place before an exit can begin.
  [[maybe_unused]] static const bool has_exit_handler =
      (ExitDelay::RegisterHandler(), true);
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
  if (stamp_.inherited()) {
    return Future<>(Annotate(CheckNotInherited(), NameOf(request.kind)));
  }
  std::optional<Future<>> future = scheduler_->TryIssueInline(request);
  return future ? *std::move(future) : PrepareAndSubmit(request);
}

Future<> ProcessGroup::State::PrepareAndSubmit(const Request& request) {
  Ref<Work> work = scheduler_->NewWork();
  PreparedCall& call = work->call();
  absl::Status status =
      internal::HostFunctionScope::active()
          ? FailedPrecondition("a host function on a GPU may not call it")
          : CatchExceptions([&] { return Prepare(request, staging_, call); });
  if (status.ok()) status = scheduler_->backend().Supports(call.operation);
  if (!status.ok()) return Refuse(request.kind, status, std::move(work));
  if (call.operation.is_captured()) return Capture(std::move(work));
  return scheduler_->Submit(std::move(work));
}

Future<> ProcessGroup::State::Capture(Ref<Work> work) {
  const Stream stream = work->call().operation.capture_stream;
  const absl::Status status = scheduler_->Submit(std::move(work)).Wait();
  return status.ok() ? stream.Record() : Future<>(status);
}

Future<> ProcessGroup::State::Refuse(OpKind kind, const absl::Status& error,
                                     Ref<Work> work) {
  work->Release();
  if (IsCollective(kind)) {
    Prepare({.kind = OpKind::kRefused}, staging_, work->call()).IgnoreError();
    scheduler_->Submit(std::move(work));
  }
  std::string context(NameOf(kind));
  if (absl::IsUnimplemented(error)) {
    absl::StrAppendFormat(&context, " on the %s backend",
                          scheduler_->backend().name());
  }
  return Future<>(Annotate(error, context));
}

absl::Status ProcessGroup::State::Close(Deadline deadline) {
  TANDEM_RETURN_IF_ERROR(CheckNotInherited());
  scheduler_->Drain();
  std::call_once(close_once_, [&] {
    close_status_ = scheduler_->Close();
    StopWatchingForJoiners();
    close_status_.Update(rendezvous_->Leave(close_status_, [&] {
      return deadline.Expired() ? DeadlineExceeded("the grace period is over")
                                : scheduler_->CheckPeers();
    }));
  });
  return close_status_;
}

void ProcessGroup::State::CloseAndDelete(State* state) {
  if (state->stamp_.inherited()) return;
  const bool waits = !OnLibraryThread();
  Promise<> promise;
  const Future<> deleted = promise.future();
  auto closer = StartThread(
      "tandem-close", [state, waits, promise = std::move(promise)]() mutable {
        // If no caller waits, the exit does, so that the peers see the group
        // close and not die.
        std::optional<ExitDelay> delay_exit;
        if (!waits) delay_exit.emplace();
        state->Close().IgnoreError();
        delete state;
        promise.Set();
      });
  if (!closer.ok()) {
    // With no thread to be had, close here. The abort keeps that from waiting
    // for pending work or for the peers.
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
