#include "tandem/autograd/generator.h"

#include "tandem/autograd/graph/saved_value.h"
#include "tandem/autograd/scopes.h"
#include "tandem/core/kernels/nn/dropout.h"

namespace tandem::autograd::nn {

Generator::Generator(uint64_t seed, uint64_t stream)
    : seed_(kernels::RandomBits(kernels::RandomBits(seed, 0), stream)),
      position_(std::make_shared<std::atomic<uint64_t>>(0)) {}

uint64_t Generator::NextKey() const {
  const auto draw = [&] { return kernels::RandomBits(seed_, (*position_)++); };
  internal::CheckpointCall* const source = internal::mode.key_source;
  return source != nullptr ? source->RandomKey(draw) : draw();
}

}  // namespace tandem::autograd::nn
