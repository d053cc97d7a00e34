#ifndef TANDEM_AUTOGRAD_SGD_H_
#define TANDEM_AUTOGRAD_SGD_H_

#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

struct SgdOptions {
  double learning_rate = 0.01;
};

// Stochastic gradient descent.
//
// Thread-compatible.
class Sgd {
 public:
  Sgd(std::vector<Variable> parameters, const SgdOptions& options)
      : parameters_(std::move(parameters)),
        options_(options),
        checked_(CheckParameters(parameters_)) {}

  // Moves each parameter that has a gradient against it, in place. On an error
  // it changes none. Graphs built from the old values must not be run
  // afterwards.
  absl::Status Step();

  // Forgets the gradients, so that the next pass starts from none.
  void ClearGrads();

 private:
  std::vector<Variable> parameters_;
  SgdOptions options_;
  absl::Status checked_;
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_SGD_H_
