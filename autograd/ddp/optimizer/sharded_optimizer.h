#ifndef TANDEM_AUTOGRAD_DDP_OPTIMIZER_SHARDED_OPTIMIZER_H_
#define TANDEM_AUTOGRAD_DDP_OPTIMIZER_SHARDED_OPTIMIZER_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "tandem/autograd/ddp/optimizer.h"

namespace tandem::autograd::ddp {

// Implements DataParallelOptimizer::Create for the option `shard`.
absl::StatusOr<std::unique_ptr<DataParallelOptimizer>> CreateShardedOptimizer(
    const c10d::ProcessGroup& group, std::shared_ptr<Optimizer> optimizer,
    size_t piece_bytes);

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_OPTIMIZER_SHARDED_OPTIMIZER_H_
