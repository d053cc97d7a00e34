// Implements Context::Backward (autograd/distributed/context.h): the leader's
// side of a distributed backward pass.
//
// The graph is spread over the workers. Where a Variable crossed between two,
// the receiver has a ReceiveNode, and the sender has a send with the same id.
// The worker that calls Backward is the leader, and drives two phases.
//
// Phase 1, mark, finds the sends that the loss depends on. The leader walks its
// own graph from the outputs, and collects the send ids of the ReceiveNodes
// that it reaches. It passes each id to its sender in kMark. That worker makes
// the send a root of its WorkerPass, walks on from it, and replies with the ids
// that it newly reaches. The leader repeats this until no new id comes back,
// which takes one round trip for each level of calls.
//
// Phase 2, run, computes the gradients. The leader sends kRun to every worker
// that it marked, and each runs an ordinary engine pass over its roots. A
// ReceiveNode sends its gradient directly to the sender in kGradient, where it
// feeds the root of that send. Backward succeeds when all worker passes have.
//
// Invariants:
//   - Marking ends everywhere before any node runs. So each worker knows all
//     its roots in advance, and a gradient always finds its worker pass, even
//     if it arrives before kRun.
//   - A send is a root only if its ReceiveNode was reached, and such a node
//     sends exactly one kGradient, even when it has no gradient. So no worker
//     waits for the gradient of a result that the loss does not use.
//   - Errors go through the leader. A worker reports its error in its reply to
//     kMark or kRun. The leader keeps the first, cancels its outstanding calls
//     and sends kAbort to every marked worker, without waiting for them.
//   - A lost worker fails the leader's pass, and a lost leader fails every
//     worker's: see Registry::OnLost.
//
// If the timeout passes while marking, the leader blames the workers that have
// not answered. While running, most workers only wait for gradients, so the
// leader first asks each in kHoldsUp whether it has work of its own to do.

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "tandem/autograd/distributed/context.h"
#include "tandem/autograd/distributed/context/registry.h"
#include "tandem/autograd/graph/roots.h"
#include "tandem/autograd/ops/operation.h"

namespace tandem::autograd::distributed {
namespace {

// How long a worker has to answer kHoldsUp before it counts as stopped.
constexpr absl::Duration kHoldsUpTimeout = absl::Seconds(1);

// The timeout of one pass.
struct TimeLimit {
  // Returns whether a call of the leader's failed with `error` by timing out.
  bool HasCaused(const absl::Status& error) const {
    return absl::IsDeadlineExceeded(error) && deadline.Expired();
  }

  // Returns the error for a pass that has timed out because of `workers`.
  absl::Status BlameOn(const rpc::Client& client,
                       const std::vector<int>& workers) const {
    const auto append_name = [&](std::string* names, int worker) {
      *names += client.names()[worker];
    };
    return c10d::Blame(
        DeadlineExceeded(
            "Backward: the pass did not end within %s, and was held up by %s",
            absl::FormatDuration(timeout),
            absl::StrJoin(workers, ", ", append_name)),
        workers);
  }

  absl::Duration timeout;
  Deadline deadline = Deadline::After(timeout);
};

// Returns the workers that hold up the leader's running `worker_pass`: those
// that say so, and those that do not answer. The leader may be among them.
std::vector<int> FindStragglers(const rpc::Client& client,
                                const WorkerPass& worker_pass) {
  std::map<int, Future<bool>> answers;
  for (const int worker : worker_pass.workers()) {
    answers.emplace(worker,
                    ControlCall<bool>(
                        client, {kHoldsUpTimeout, worker_pass.failure_token()},
                        worker, kHoldsUp, worker_pass.pass_id()));
  }
  std::vector<int> stragglers;
  for (const auto& [worker, answer] : answers) {
    if (answer.Wait().value_or(true)) stragglers.push_back(worker);
  }
  return stragglers;
}

// Fails the leader's `worker_pass`, whose kRun to `worker` has ended with
// `error`. After a timeout, first finds out whom to blame.
void FailRunningPass(const rpc::Client& client, WorkerPass& worker_pass,
                     const TimeLimit& limit, int worker,
                     const absl::Status& error) {
  if (!limit.HasCaused(error)) return worker_pass.Fail(error);
  std::vector<int> stragglers = FindStragglers(client, worker_pass);
  // There are none if the pass has ended just after its timeout.
  if (stragglers.empty()) stragglers = {worker};
  worker_pass.Fail(limit.BlameOn(client, stragglers));
}

// Runs phase 1 from `outputs`. `worker_pass` is the leader's own, and
// afterwards depends on every worker that was asked to mark.
absl::Status MarkEverywhere(const rpc::Client& client,
                            const std::shared_ptr<WorkerPass>& worker_pass,
                            absl::Span<const Output> outputs,
                            const TimeLimit& limit) {
  // Add the roots before checking for errors, so that even a failed pass
  // reaches its leaves: see WorkerPass::Fail.
  std::vector<engine::Root> roots;
  const absl::Status seeded = AddRootsOf("Backward", outputs, roots);
  absl::StatusOr<Ids> reached = worker_pass->AddRoots(std::move(roots));
  TANDEM_RETURN_IF_ERROR(seeded);
  TANDEM_RETURN_IF_ERROR(worker_pass->context()->status());
  while (reached.ok() && !reached->empty()) {
    std::map<int, Ids> by_sender;
    for (const Id send : *reached) by_sender[CreatorRank(send)].push_back(send);
    std::map<int, Future<Ids>> answers;
    for (const auto& [worker, sends] : by_sender) {
      worker_pass->DependOn(worker);
      const Future<Ids> answer =
          worker == client.rank()
              ? Future<Ids>(worker_pass->Mark(sends))
              : ControlCall<Ids>(
                    client,
                    {limit.deadline.Remaining(), worker_pass->failure_token()},
                    worker, kMark, worker_pass->context()->id(),
                    worker_pass->pass_id(), sends);
      // Fail at once, which cancels the calls to the other workers.
      answer.OnReady([worker_pass, limit](const absl::StatusOr<Ids>& result) {
        if (!result.ok() && !limit.HasCaused(result.status())) {
          worker_pass->Fail(result.status());
        }
      });
      answers.emplace(worker, answer);
    }
    reached->clear();
    std::vector<int> late;
    for (const auto& [worker, answer] : answers) {
      const absl::StatusOr<Ids> more = answer.Wait();
      if (limit.HasCaused(more.status())) {
        late.push_back(worker);
        continue;
      }
      TANDEM_RETURN_IF_ERROR(more.status());
      reached->insert(reached->end(), more->begin(), more->end());
    }
    if (!late.empty()) return limit.BlameOn(client, late);
  }
  return reached.status();
}

// Runs phase 2, and blocks until the pass has ended everywhere or has failed.
// The outcome is the status of `worker_pass`. If that has failed already, this
// only sends kAbort to the marked workers.
void RunEverywhere(const rpc::Client& client,
                   const std::shared_ptr<WorkerPass>& worker_pass,
                   const engine::Options& options, const TimeLimit& limit) {
  std::set<int> others = worker_pass->workers();
  others.erase(client.rank());
  std::once_flag once;
  const auto abort_others = [&] {
    std::call_once(once, [&] {
      for (const int worker : others) {
        ControlNotify(client, worker, kAbort, worker_pass->context()->id(),
                      worker_pass->pass_id(),
                      c10d::EncodeStatus(worker_pass->status(), 2048))
            .IgnoreError();
      }
    });
  };
  const std::stop_callback on_failure(worker_pass->failure_token(),
                                      abort_others);
  // The calls time out together, so only the first callback acts.
  const auto has_seen_error = std::make_shared<std::atomic<bool>>(false);
  std::map<int, Future<>> runs;
  for (const int worker : others) {
    runs[worker] = ControlCall(
        client, {limit.deadline.Remaining(), worker_pass->failure_token()},
        worker, kRun, worker_pass->pass_id(), options.keep_graph,
        options.check_nan);
    runs[worker].OnReady([=](const absl::Status& status) {
      if (!status.ok() && !has_seen_error->exchange(true)) {
        FailRunningPass(client, *worker_pass, limit, worker, status);
      }
    });
  }
  worker_pass->Run(options);
  for (const auto& [worker, run] : runs) {
    if (const absl::Status status = run.Wait(); !status.ok()) {
      FailRunningPass(client, *worker_pass, limit, worker, status);
    }
  }
  // Another thread may have set the error without yet running `on_failure`,
  // which is unregistered on return and would then never run.
  if (!worker_pass->status().ok()) abort_others();
}

}  // namespace

absl::Status Context::Backward(absl::Span<const Output> outputs,
                               const PassOptions& options) const {
  if (outputs.empty()) return InvalidArgument("Backward: there is no output");
  const TimeLimit limit = {options.timeout};
  Registry& registry = state_->registry();
  TANDEM_RETURN_IF_ERROR(registry.CheckNotInherited());
  const std::shared_ptr<WorkerPass> worker_pass =
      registry.OpenWorkerPass(registry.NewId(), state_);
  if (const absl::Status marked =
          MarkEverywhere(registry.client(), worker_pass, outputs, limit);
      !marked.ok()) {
    worker_pass->Fail(marked);
  }
  RunEverywhere(registry.client(), worker_pass,
                {.keep_graph = options.keep_graph,
                 .stream = StreamFor(outputs[0].value.value()),
                 .check_nan = internal::mode.checks_nan},
                limit);
  registry.CloseWorkerPass(worker_pass->pass_id());
  return worker_pass->status();
}

}  // namespace tandem::autograd::distributed
