// Times three cases between two worker processes: an empty call, a call with a
// 16 MiB tensor, and a forward call with its distributed backward pass. Worker
// 0 calls and worker 1 serves. tools/peers/pytorch/rpc_worker.py has the same
// cases for PyTorch.

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/functional/function_ref.h"
#include "tandem/autograd/distributed/context.h"
#include "tandem/autograd/ops.h"
#include "tandem/c10d/launch.h"
#include "tandem/c10d/launcher_environment.h"
#include "tandem/core/deadline.h"
#include "tandem/core/program.h"

ABSL_FLAG(absl::Duration, time, absl::Seconds(1),
          "How long to measure each case, after a quarter as long to warm up.");
ABSL_FLAG(bool, tcp, false, "Use TCP even on one host.");

namespace tandem {
namespace {

using autograd::Variable;
using autograd::distributed::Runtime;
using autograd::distributed::ScopedContext;
using c10d::rpc::Agent;

constexpr int64_t kLargeElements = (int64_t{16} << 20) / sizeof(float);
constexpr int64_t kSmallElements = 16;

// Returns a float32 vector of `count` elements, each equal to `value`.
absl::StatusOr<Tensor> FilledTensor(int64_t count, float value) {
  TANDEM_ASSIGN_OR_RETURN(Tensor tensor,
                          Tensor::Empty({count}, DType::kFloat32));
  std::fill_n(tensor.data<float>(), count, value);
  return tensor;
}

absl::Status CheckResult(bool is_correct) {
  return is_correct ? absl::OkStatus() : DataLoss("a result is wrong");
}

// Repeats `step` for a quarter of --time to warm up, and then for --time.
// Prints the median duration of the latter steps, in the form that
// tools/compare parses.
absl::Status Measure(const char* name, absl::FunctionRef<absl::Status()> step) {
  std::vector<absl::Duration> times;
  for (const absl::Duration length :
       {absl::GetFlag(FLAGS_time) / 4, absl::GetFlag(FLAGS_time)}) {
    times.clear();
    for (const Deadline end = Deadline::After(length);
         times.empty() || !end.Expired();) {
      const Stopwatch stopwatch;
      TANDEM_RETURN_IF_ERROR(Annotate(step(), name));
      times.push_back(stopwatch.Elapsed());
    }
  }
  std::ranges::sort(times);
  absl::PrintF("%s: %.1f us\n", name,
               absl::ToDoubleMicroseconds(times[times.size() / 2]));
  return absl::OkStatus();
}

// Times each case against worker 1, and checks its results.
absl::Status MeasureAll(const Agent& agent, const Runtime& runtime) {
  TANDEM_RETURN_IF_ERROR(
      Measure("empty call", [&] { return agent.Call(1, "nothing").Wait(); }));

  TANDEM_ASSIGN_OR_RETURN(const Tensor large, FilledTensor(kLargeElements, 1));
  TANDEM_RETURN_IF_ERROR(Measure("16 MiB argument", [&]() -> absl::Status {
    TANDEM_ASSIGN_OR_RETURN(const float sum, agent.Call<float>(1, "sample", large).Wait());
    return CheckResult(sum * 1024 == kLargeElements);
  }));

  TANDEM_ASSIGN_OR_RETURN(const Tensor small, FilledTensor(kSmallElements, 1));
  const Variable x = Variable::Parameter(small);
  return Measure("backward step", [&]() -> absl::Status {
    const ScopedContext context(runtime);
    TANDEM_ASSIGN_OR_RETURN(const Variable y, agent.Call<Variable>(1, "scale", x).Wait());
    TANDEM_RETURN_IF_ERROR(context.Backward(Sum(y)));
    TANDEM_ASSIGN_OR_RETURN(const Tensor gradient, context.grad(x));
    return CheckResult(*gradient.data<float>() == 3);
  });
}

// Runs one worker. When it was not started by a launcher, it starts two copies
// of this program as the workers instead.
absl::Status Main(const CommandLine& line) {
  if (!c10d::StartedByLauncher()) {
    return c10d::Launch(
        {.command = line.command, .ranks = 2, .prefix_output = false});
  }
  TANDEM_ASSIGN_OR_RETURN(
      const auto agent,
      Agent::Create({.always_use_tcp = absl::GetFlag(FLAGS_tcp)}));
  TANDEM_ASSIGN_OR_RETURN(const Runtime runtime, Runtime::Create(*agent));
  TANDEM_ASSIGN_OR_RETURN(const Tensor threes, FilledTensor(kSmallElements, 3));
  TANDEM_RETURN_IF_ERROR(agent->Register("nothing", [] {}));
  // Sums one element of each 4 KiB page, so that every page is really read.
  TANDEM_RETURN_IF_ERROR(agent->Register("sample", [](const Tensor& tensor) {
    float sum = 0;
    for (int64_t i = 0; i < tensor.numel(); i += 1024) {
      sum += tensor.data<float>()[i];
    }
    return sum;
  }));
  TANDEM_RETURN_IF_ERROR(agent->Register(
      "scale", [weight = Variable::Parameter(threes)](const Variable& x) {
        return x * weight;
      }));
  agent->Start();
  if (agent->rank() == 0) TANDEM_RETURN_IF_ERROR(MeasureAll(*agent, runtime));
  return agent->Shutdown();
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  return tandem::RunProgram(
      argc, argv,
      {.usage =
           "Times RPCs and a distributed backward step between two workers."},
      tandem::Main);
}
