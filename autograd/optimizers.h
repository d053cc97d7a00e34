// Optimizers, with PyTorch's formulas.

#ifndef TANDEM_AUTOGRAD_OPTIMIZERS_H_
#define TANDEM_AUTOGRAD_OPTIMIZERS_H_

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

// Move-only and thread-compatible.
class Optimizer {
 public:
  Optimizer(Optimizer&&) = default;
  Optimizer& operator=(Optimizer&&) = default;
  virtual ~Optimizer() = default;

  // Moves each parameter that has a gradient, in place and on its own stream.
  // With a wrong option or parameter, or no memory for the state, it moves
  // none.
  absl::Status Step();

  // The same by other gradients than their own, one or none for each.
  absl::Status Step(absl::Span<const std::optional<Tensor>> gradients);

  const Variables& parameters() const { return parameters_; }

  // Forgets the gradients, so that the next pass starts from none.
  void ClearGrads();

  double learning_rate() const { return learning_rate_; }
  void set_learning_rate(double rate) { learning_rate_ = rate; }

  // All that it remembers between steps: to save, to write over in order to
  // restore, or to give to DataParallel::Join.
  absl::StatusOr<std::vector<Tensor>> state();

 protected:
  Optimizer(const char* name, Variables parameters, double learning_rate);

 private:
  virtual absl::Status CheckOptions() const = 0;
  virtual absl::StatusOr<std::vector<Tensor>> NewState(
      const Tensor& value) const = 0;
  virtual absl::Status Update(const Tensor& value, const Tensor& grad,
                              absl::Span<const Tensor> state) const = 0;

  absl::Status Prepare();

  const char* name_;
  Variables parameters_;
  double learning_rate_;
  std::vector<std::vector<Tensor>> states_;  // Of the first parameters.
  absl::Status checked_;
};

struct SgdOptions {
  double learning_rate = 0.01;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

// Stochastic gradient descent. It works on a GPU too.
class Sgd final : public Optimizer {
 public:
  Sgd(Variables parameters, const SgdOptions& options);

 private:
  absl::Status CheckOptions() const override;
  absl::StatusOr<std::vector<Tensor>> NewState(
      const Tensor& value) const override;
  absl::Status Update(const Tensor& value, const Tensor& grad,
                      absl::Span<const Tensor> state) const override;

  SgdOptions options_;
};

struct AdamOptions {
  double learning_rate = 0.001;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  bool decouple_weight_decay = false;  // As in AdamW.
};

class Adam final : public Optimizer {
 public:
  Adam(Variables parameters, const AdamOptions& options);

 private:
  absl::Status CheckOptions() const override;
  absl::StatusOr<std::vector<Tensor>> NewState(
      const Tensor& value) const override;
  absl::Status Update(const Tensor& value, const Tensor& grad,
                      absl::Span<const Tensor> state) const override;

  AdamOptions options_;
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPTIMIZERS_H_
