// Tests distributed autograd together with DataParallel. Workers 1 and 2 are
// trainers with replicas of a dense weight, and worker 0 is a parameter server
// with a shared weight.

#include "tandem/autograd/ddp/data_parallel.h"

#include <string>
#include <vector>

#include "tandem/autograd/optimizers.h"
#include "tandem/autograd/testing/helpers.h"
#include "tests/rpc/support/job.h"

namespace tandem::test {
namespace {

using autograd::ddp::DataParallel;
using distributed::Context;
using distributed::ScopedContext;
using ::testing::ElementsAre;
using Numbers = std::vector<double>;

// Runs `steps` steps on a trainer, and returns the gradients of the dense and
// the shared weight for each step in turn. The loss is dense * shared * input,
// where dense is 2, shared is 3 and input is 10 * step + the trainer's rank.
//
// Steps count from 1. The server's backward step fails in `failing_step`, so 0
// means never.
absl::StatusOr<Numbers> Train(const Worker& worker, int steps,
                              int failing_step) {
  const rpc::Agent& agent = worker.agent();
  TANDEM_ASSIGN_OR_RETURN(
      const auto group,
      c10d::InitProcessGroup({.timeout = kPatience,
                              .rank = agent.rank() - 1,
                              .size = 2,
                              .store = worker.latches().store()}));
  const Variable dense = Scalar(2);
  TANDEM_ASSIGN_OR_RETURN(const DataParallel parallel,
                          DataParallel::Create(group, {dense}));
  Numbers gradients;
  for (int step = 1; step <= steps; ++step) {
    const double input = 10 * step + agent.rank();
    // In step 2, trainer 2 runs a local pass while trainer 1 runs a distributed
    // one. Their dense gradients must still be averaged.
    if (step == 2 && agent.rank() == 2) {
      TANDEM_RETURN_IF_ERROR(Backward(dense * (3 * input)));
      gradients.insert(gradients.end(), {Grad(dense)[0], 0});
      dense.ClearGrad();
      continue;
    }
    const ScopedContext context(worker.runtime());
    TANDEM_ASSIGN_OR_RETURN(
        const Variable loss,
        agent.Call<Variable>(0, "scale", dense * input, step == failing_step)
            .Wait());
    TANDEM_RETURN_IF_ERROR(context.Backward(loss));
    if (dense.grad()) {
      return absl::InternalError("the gradient is outside the context");
    }
    TANDEM_ASSIGN_OR_RETURN(const Tensor own, context.grad(dense));
    TANDEM_ASSIGN_OR_RETURN(const Tensor shared,
                            agent.Call<Tensor>(0, "grad").Wait());
    gradients.insert(gradients.end(), {Values(own)[0], Values(shared)[0]});
  }
  TANDEM_RETURN_IF_ERROR(parallel.Join());
  return gradients;
}

// Registers the server's functions, "scale" and "grad", and the trainers'
// "train".
void RegisterTrainers(Worker& worker) {
  const Variable shared = Scalar(3);
  worker.Register("scale", [shared](const Variable& x, bool fails) {
    return BackwardProbe::On(x * shared, [fails](const auto&,
                                                 const Variable& gradient) {
      return fails ? Variable::Failed(absl::DataLossError("boom")) : gradient;
    });
  });
  worker.Register("grad",
                  [shared] { return Context::Current()->grad(shared); });
  worker.Register("train", [&worker](int steps, int failing_step) {
    return Train(worker, steps, failing_step);
  });
}

TEST(DistributedDataParallelTest,
     AveragesInsideAndOutsideAContextWithUnevenInputs) {
  const Job job = StartJob<RegisterTrainers>({.size = 3});
  const Future<Numbers> longer = job->Call<Numbers>(1, "train", 4, 0);
  const Future<Numbers> shorter = job->Call<Numbers>(2, "train", 3, 0);
  EXPECT_THAT(longer.Wait(),
              IsOkAndHolds(ElementsAre(3 * 11.5, 2 * 11, 3 * 21.5, 2 * 21,
                                       3 * 31.5, 2 * 31, 3 * 41, 2 * 41)));
  EXPECT_THAT(shorter.Wait(),
              IsOkAndHolds(ElementsAre(3 * 11.5, 2 * 12, 3 * 21.5, 0, 3 * 31.5,
                                       2 * 32)));
  EXPECT_EQ(job.CountContexts(), 0);
}

TEST(DistributedDataParallelTest, ARemoteErrorReachesTheOtherReplica) {
  const Job job = StartJob<RegisterTrainers>({.size = 3});
  const Future<Numbers> failing = job->Call<Numbers>(1, "train", 3, 3);
  const Future<Numbers> other = job->Call<Numbers>(2, "train", 3, 0);
  EXPECT_THAT(failing.Wait(),
              FailsWith(absl::StatusCode::kDataLoss, "worker0.*boom"));
  EXPECT_THAT(other.Wait(),
              FailsWith(absl::StatusCode::kCancelled, "worker0.*boom"));
}

}  // namespace
}  // namespace tandem::test
