#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_OPTIMIZER_HANDLERS_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_OPTIMIZER_HANDLERS_H_

#include "absl/status/status.h"
#include "tandem/c10d/rpc/agent.h"

namespace tandem::autograd::distributed {

// Registers the functions that a DistributedOptimizer calls on the owners of
// its parameters, to create a local optimizer there and to step it.
// Runtime::Create calls this on every worker.
absl::Status RegisterOptimizerHandlers(c10d::rpc::Agent& agent);

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_OPTIMIZER_HANDLERS_H_
