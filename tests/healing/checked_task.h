#ifndef TANDEM_TESTS_HEALING_CHECKED_TASK_H_
#define TANDEM_TESTS_HEALING_CHECKED_TASK_H_

#include <array>
#include <cmath>
#include <cstdint>
#include <memory>

#include "tandem/autograd/autograd.h"
#include "tandem/c10d/process_group.h"
#include "tandem/core/status.h"

namespace tandem::test {

// A training task whose right weights after any step are known, however many
// ranks share it. A step that is lost or applied twice, a share that is missing
// and a momentum that is not handed over all change the weights for good.
class CheckedTask {
 public:
  // Only the `initial` weight of 0 gives the right results, so a rank with
  // another must be overwritten.
  explicit CheckedTask(double initial)
      : weights_(autograd::Variable::Parameter(
            *Tensor::Zeros({kWeights}, DType::kFloat64))) {
    weights_.value().data<double>()[0] = initial;
  }

  std::unique_ptr<autograd::Optimizer> NewOptimizer() const {
    return std::make_unique<autograd::Sgd>(
        autograd::Variables{weights_},
        autograd::SgdOptions{.learning_rate = 1, .momentum = kMomentum});
  }

  absl::Status ComputeGradients(int64_t step,
                                const c10d::ProcessGroup& group) const {
    const Tensor inputs = *Tensor::Zeros({kWeights}, DType::kFloat64);
    for (int sample = group.rank(); sample < kSamples; sample += group.size()) {
      for (int i = 0; i < kWeights; ++i) {
        inputs.data<double>()[i] += Input(step, sample, i) * group.size();
      }
    }
    return Backward(Sum(weights_ * autograd::Variable::Constant(inputs)));
  }

  // Fails unless the weights are those after `steps` steps.
  absl::Status Check(int64_t steps) {
    if (steps < expected_.steps) expected_ = {};
    for (; expected_.steps < steps; ++expected_.steps) {
      for (int i = 0; i < kWeights; ++i) {
        expected_.momenta[i] *= kMomentum;
        for (int sample = 0; sample < kSamples; ++sample) {
          expected_.momenta[i] += Input(expected_.steps, sample, i);
        }
        expected_.weights[i] -= expected_.momenta[i];
      }
    }
    for (int i = 0; i < kWeights; ++i) {
      const double weight = weights_.value().data<double>()[i];
      if (std::abs(weight - expected_.weights[i]) < 1e-3) continue;
      return DataLoss("weight %d is %g after %d steps, and should be %g", i,
                      weight, steps, expected_.weights[i]);
    }
    return absl::OkStatus();
  }

 private:
  static constexpr int kWeights = 64;
  static constexpr int kSamples = 12;  // In each step, on all ranks together.
  static constexpr double kMomentum = 0.5;

  struct Expected {
    int64_t steps = 0;
    std::array<double, kWeights> weights = {};
    std::array<double, kWeights> momenta = {};
  };

  static double Input(int64_t step, int sample, int weight) {
    return static_cast<double>(1 + (step * 7 + sample * 5 + weight) % 13);
  }

  autograd::Variable weights_;
  Expected expected_;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_HEALING_CHECKED_TASK_H_
