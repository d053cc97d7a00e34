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

#include <map>
#include <mutex>
#include <stop_token>
#include <utility>
#include <vector>

#include "tandem/autograd/distributed/context.h"
#include "tandem/autograd/distributed/context/registry.h"
#include "tandem/autograd/graph/roots.h"
#include "tandem/autograd/ops/operation.h"

namespace tandem::autograd::distributed {
namespace {

// Makes `worker_pass` fail as soon as `call` does, which cancels the leader's
// other calls. Returns `call`.
template <typename T>
Future<T> FailPassOnError(const std::shared_ptr<WorkerPass>& worker_pass,
                          Future<T> call) {
  call.OnReady([worker_pass](const Result<T>& result) {
    if constexpr (std::is_void_v<T>) {
      if (!result.ok()) worker_pass->Fail(result);
    } else {
      if (!result.ok()) worker_pass->Fail(result.status());
    }
  });
  return call;
}

// Runs phase 1 from `outputs`. `worker_pass` is the leader's own, and
// afterwards depends on every worker that was asked to mark.
absl::Status MarkEverywhere(const rpc::Client& client,
                            const std::shared_ptr<WorkerPass>& worker_pass,
                            absl::Span<const Output> outputs,
                            Deadline deadline) {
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
    std::vector<Future<Ids>> answers;
    for (const auto& [worker, sends] : by_sender) {
      worker_pass->DependOn(worker);
      answers.push_back(FailPassOnError(
          worker_pass,
          worker == client.rank()
              ? Future<Ids>(worker_pass->Mark(sends))
              : ControlCall<Ids>(
                    client,
                    {deadline.Remaining(), worker_pass->failure_token()},
                    worker, kMark, worker_pass->context()->id(),
                    worker_pass->pass_id(), sends)));
    }
    reached->clear();
    for (const Future<Ids>& answer : answers) {
      TANDEM_ASSIGN_OR_RETURN(const Ids more, answer.Wait());
      reached->insert(reached->end(), more.begin(), more.end());
    }
  }
  return reached.status();
}

// Runs phase 2, and blocks until the pass has ended everywhere or has failed.
// The outcome is the status of `worker_pass`. If that has failed already, this
// only sends kAbort to the marked workers.
void RunEverywhere(const rpc::Client& client,
                   const std::shared_ptr<WorkerPass>& worker_pass,
                   const engine::Options& options, Deadline deadline) {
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
  std::vector<Future<>> runs;
  runs.reserve(others.size());
  for (const int worker : others) {
    runs.push_back(FailPassOnError(
        worker_pass,
        ControlCall(client,
                    {deadline.Remaining(), worker_pass->failure_token()},
                    worker, kRun, worker_pass->pass_id(), options.keep_graph,
                    options.check_nan)));
  }
  worker_pass->Run(options);
  for (const Future<>& run : runs) {
    if (const absl::Status status = run.Wait(); !status.ok()) {
      worker_pass->Fail(status);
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
  const Deadline deadline = Deadline::After(options.timeout);
  Registry& registry = state_->registry();
  TANDEM_RETURN_IF_ERROR(registry.CheckNotInherited());
  const std::shared_ptr<WorkerPass> worker_pass =
      registry.OpenWorkerPass(registry.NewId(), state_);
  if (const absl::Status marked =
          MarkEverywhere(registry.client(), worker_pass, outputs, deadline);
      !marked.ok()) {
    worker_pass->Fail(marked);
  }
  RunEverywhere(registry.client(), worker_pass,
                {.keep_graph = options.keep_graph,
                 .stream = StreamFor(outputs[0].value.value()),
                 .check_nan = internal::mode.checks_nan},
                deadline);
  registry.CloseWorkerPass(worker_pass->pass_id());
  return worker_pass->status();
}

}  // namespace tandem::autograd::distributed
