// The worker that calls Backward leads the pass. It has each other mark what
// the loss reaches there, until nothing new is reached; and then has them all
// run. Gradients go from worker to worker directly.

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

// Makes `part` fail as soon as `call` does, which cancels its other calls.
template <typename T>
Future<T> Watch(const std::shared_ptr<WorkerPass>& part, Future<T> call) {
  call.OnReady([part](const Result<T>& result) {
    if constexpr (std::is_void_v<T>) {
      if (!result.ok()) part->Fail(result);
    } else {
      if (!result.ok()) part->Fail(result.status());
    }
  });
  return call;
}

absl::Status MarkEverywhere(const rpc::Client& client,
                            const std::shared_ptr<WorkerPass>& part,
                            absl::Span<const Output> outputs,
                            Deadline deadline) {
  std::vector<engine::Root> roots;
  const absl::Status seeded = AddRootsOf("Backward", outputs, roots);
  absl::StatusOr<Ids> reached = part->AddRoots(std::move(roots));
  TANDEM_RETURN_IF_ERROR(seeded);
  TANDEM_RETURN_IF_ERROR(part->context()->status());
  while (reached.ok() && !reached->empty()) {
    std::map<int, Ids> by_maker;
    for (const Id send : *reached) by_maker[MakerOf(send)].push_back(send);
    std::vector<Future<Ids>> answers;
    for (const auto& [worker, sends] : by_maker) {
      part->DependOn(worker);
      answers.push_back(Watch(
          part,
          worker == client.rank()
              ? Future<Ids>(part->Mark(sends))
              : Ask<Ids>(client, {deadline.Remaining(), part->failed()}, worker,
                         kMark, part->context()->id(), part->pass(), sends)));
    }
    reached->clear();
    for (const Future<Ids>& answer : answers) {
      TANDEM_ASSIGN_OR_RETURN(const Ids more, answer.Wait());
      reached->insert(reached->end(), more.begin(), more.end());
    }
  }
  return reached.status();
}

void RunEverywhere(const rpc::Client& client,
                   const std::shared_ptr<WorkerPass>& part,
                   const engine::Options& options, Deadline deadline) {
  std::set<int> others = part->workers();
  others.erase(client.rank());
  std::once_flag once;
  const auto abort_others = [&] {
    std::call_once(once, [&] {
      for (const int worker : others) {
        Tell(client, worker, kAbort, part->context()->id(), part->pass(),
             c10d::EncodeStatus(part->status(), 2048))
            .IgnoreError();
      }
    });
  };
  const std::stop_callback on_failure(part->failed(), abort_others);
  std::vector<Future<>> runs;
  runs.reserve(others.size());
  for (const int worker : others) {
    runs.push_back(Watch(
        part, Ask(client, {deadline.Remaining(), part->failed()}, worker, kRun,
                  part->pass(), options.keep_graph, options.check_nan)));
  }
  part->Run(options);
  for (const Future<>& run : runs) {
    if (const absl::Status status = run.Wait(); !status.ok()) {
      part->Fail(status);
    }
  }
  // The thread that failed it may not have come to `on_failure` yet, and then
  // never will.
  if (!part->status().ok()) abort_others();
}

}  // namespace

absl::Status Context::Backward(absl::Span<const Output> outputs,
                               const PassOptions& options) const {
  if (outputs.empty()) return InvalidArgument("Backward: there is no output");
  const Deadline deadline = Deadline::After(options.timeout);
  Registry& registry = state_->registry();
  const std::shared_ptr<WorkerPass> part =
      registry.OpenPart(registry.NewId(), state_);
  if (const absl::Status marked =
          MarkEverywhere(registry.client(), part, outputs, deadline);
      !marked.ok()) {
    part->Fail(marked);
  }
  RunEverywhere(registry.client(), part,
                {.keep_graph = options.keep_graph,
                 .stream = StreamFor(outputs[0].value.value()),
                 .check_nan = internal::mode.checks_nan},
                deadline);
  registry.ClosePart(part->pass());
  return part->status();
}

}  // namespace tandem::autograd::distributed
