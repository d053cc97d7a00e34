#ifndef TANDEM_AUTOGRAD_DDP_TENSOR_PART_H_
#define TANDEM_AUTOGRAD_DDP_TENSOR_PART_H_

#include <cstdint>
#include <string>
#include <utility>

#include "tandem/core/tensor.h"

namespace tandem::autograd::ddp {

// What one rank holds of a named tensor of the job's state: either all of it,
// as every other rank does, or a run of its elements that no other rank holds.
struct TensorPart {
  // Returns the part for a tensor of which every rank has the same copy. Each
  // rank saves a share of it, so copies that differ would be mixed.
  static TensorPart Replicated(std::string name, const Tensor& tensor) {
    return {.name = std::move(name),
            .shape = {tensor.shape().begin(), tensor.shape().end()},
            .elements = tensor,
            .is_replicated = true};
  }

  // The name and the shape of the whole tensor.
  std::string name;
  Dims shape;

  // The whole tensor's elements from number `first` on, in row-major order.
  // They are the rank's own memory, and not a copy.
  int64_t first = 0;
  Tensor elements;

  bool is_replicated = false;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_TENSOR_PART_H_
