// Optimizers, with PyTorch's formulas.

#ifndef TANDEM_AUTOGRAD_OPTIMIZERS_H_
#define TANDEM_AUTOGRAD_OPTIMIZERS_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

namespace internal {
class SharedMemory;
}  // namespace internal

// The base of Sgd and Adam: updates a fixed list of parameters from their
// gradients. Constructors cannot fail; Step reports a wrong option or
// parameter.
//
// Parameters that are the very same view of the same memory are tied: a step
// updates that memory once, by the sum of their gradients. Parameters that
// overlap in another way are an error, except in Sgd without weight decay.
//
// Move-only and thread-compatible.
class Optimizer {
 public:
  Optimizer(Optimizer&&) = default;
  Optimizer& operator=(Optimizer&&) = default;
  virtual ~Optimizer() = default;

  // Updates each parameter that has a gradient, in place and on the parameter's
  // stream. If an option or a parameter is wrong, or there is no memory for the
  // optimizer's state, it updates none.
  absl::Status Step();

  // Updates the parameters from `gradients` instead of their grad(). There must
  // be one entry for each parameter; nullopt leaves that parameter alone. A
  // gradient that overlaps a parameter is read as it was before the step.
  absl::Status Step(absl::Span<const std::optional<Tensor>> gradients);

  const Variables& parameters() const { return parameters_; }

  // Calls ClearGrad on every parameter, so that the next pass starts from none.
  void ClearGrads();

  double learning_rate() const { return learning_rate_; }
  void set_learning_rate(double rate) { learning_rate_ = rate; }

  // Returns the tensors that the optimizer keeps between steps, such as
  // momenta. They are not copies: save them, write over them to restore a saved
  // state, or pass them to DataParallel::Join.
  absl::StatusOr<std::vector<Tensor>> state();

 protected:
  // `name` begins the optimizer's error messages.
  Optimizer(const char* name, Variables parameters, double learning_rate);

 private:
  // Fails if one of the subclass's options is out of range.
  virtual absl::Status CheckOptions() const = 0;

  // Returns the initial state for a parameter whose tensor is `value`.
  virtual absl::StatusOr<std::vector<Tensor>> NewState(
      const Tensor& value) const = 0;

  // Applies `grad` to one parameter's `value` and `state`, on the stream of
  // `value`.
  virtual absl::Status Update(const Tensor& value, const Tensor& grad,
                              absl::Span<const Tensor> state) const = 0;

  // These say whether an update is linear in the gradients, and whether it
  // reads the value. They decide how parameters may overlap.
  virtual bool IsLinear() const { return false; }
  virtual bool DecaysWeights() const { return false; }

  // Checks the parameters and options, and allocates any state that is missing.
  absl::Status Prepare();

  const char* name_;
  Variables parameters_;
  double learning_rate_;

  // The state of each parameter. Shorter than `parameters_` until Prepare has
  // succeeded.
  std::vector<std::vector<Tensor>> states_;

  absl::Status parameters_status_;  // From the constructor's check.

  // Null until Prepare has succeeded.
  std::shared_ptr<const internal::SharedMemory> shared_memory_;
};

struct SgdOptions {
  double learning_rate = 0.01;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

// Stochastic gradient descent, with optional momentum. Works on a GPU too.
class Sgd final : public Optimizer {
 public:
  Sgd(Variables parameters, const SgdOptions& options);

 private:
  absl::Status CheckOptions() const override;
  absl::StatusOr<std::vector<Tensor>> NewState(
      const Tensor& value) const override;
  absl::Status Update(const Tensor& value, const Tensor& grad,
                      absl::Span<const Tensor> state) const override;
  bool IsLinear() const override { return true; }
  bool DecaysWeights() const override { return options_.weight_decay != 0; }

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

// Adam, or AdamW. It gives Unimplemented on a GPU.
class Adam final : public Optimizer {
 public:
  Adam(Variables parameters, const AdamOptions& options);

 private:
  absl::Status CheckOptions() const override;
  absl::StatusOr<std::vector<Tensor>> NewState(
      const Tensor& value) const override;
  absl::Status Update(const Tensor& value, const Tensor& grad,
                      absl::Span<const Tensor> state) const override;
  bool DecaysWeights() const override { return options_.weight_decay != 0; }

  AdamOptions options_;
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPTIMIZERS_H_
