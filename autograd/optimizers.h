// Optimizers, with PyTorch's formulas.

#ifndef TANDEM_AUTOGRAD_OPTIMIZERS_H_
#define TANDEM_AUTOGRAD_OPTIMIZERS_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

namespace internal {
class SharedMemory;
}  // namespace internal

// The base of Sgd, Adam and AdamW: updates a fixed list of parameters from
// their gradients. Constructors cannot fail; Step reports a wrong option or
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

  // Scales the parameters' gradients down, if need be, so that their norm as
  // one vector is at most `max_norm`, like PyTorch's clip_grad_norm_. Returns
  // the norm that they had. If that is not finite, it instead fails with
  // OutOfRange, names the parameter, and changes nothing. It waits for their
  // streams.
  absl::StatusOr<double> ClipGradientNorm(double max_norm);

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
  friend class OptimizerAccess;

  // Fails if one of the subclass's options is out of range.
  virtual absl::Status CheckOptions() const = 0;

  // Returns the initial state for a parameter whose tensor is `value`.
  virtual absl::StatusOr<std::vector<Tensor>> NewState(
      const Tensor& value) const = 0;

  // Applies `grad` to one parameter's `value` and `state`, on the stream of
  // `value`.
  virtual absl::Status Update(const Tensor& value, const Tensor& grad,
                              absl::Span<const Tensor> state) const = 0;

  // Updates parameter number `index`, by default with Update. Override it to
  // treat the parameters differently.
  virtual absl::Status UpdateParameter(size_t /*index*/, const Tensor& value,
                                       const Tensor& grad,
                                       absl::Span<const Tensor> state) const {
    return Update(value, grad, state);
  }

  // Returns the name, in a checkpoint, of tensor number `index` of a
  // parameter's state.
  virtual std::string StateName(size_t index) const;

  // Returns whether the optimizer can be sharded: it updates each element from
  // that element's value, gradient and state alone, and each tensor of the
  // state has the value's shape or no dimensions.
  virtual bool IsElementwise() const { return false; }

  // These say whether an update is linear in the gradients, and whether it
  // reads the value. They decide how parameters may overlap.
  virtual bool IsLinear() const { return false; }
  virtual bool DecaysWeights() const { return false; }

  // Fails if a parameter or an option is wrong.
  absl::Status Check() const;

  // Calls Check, and allocates any state that is missing.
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
  std::string StateName(size_t /*index*/) const override {
    return "momentum_buffer";
  }
  bool IsElementwise() const override { return true; }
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

// Adam. It gives Unimplemented on a GPU.
class Adam final : public Optimizer {
 public:
  Adam(Variables parameters, const AdamOptions& options);

 private:
  absl::Status CheckOptions() const override;
  absl::StatusOr<std::vector<Tensor>> NewState(
      const Tensor& value) const override;
  absl::Status Update(const Tensor& value, const Tensor& grad,
                      absl::Span<const Tensor> state) const override;
  std::string StateName(size_t index) const override;
  bool IsElementwise() const override { return true; }
  bool DecaysWeights() const override { return options_.weight_decay != 0; }

  AdamOptions options_;
};

// Some of an optimizer's parameters, with settings of their own.
struct ParameterGroup {
  Variables parameters;

  // Multiplies the optimizer's learning rate, so that a schedule moves the
  // rates of all the groups.
  double learning_rate_scale = 1;

  std::optional<double> weight_decay;  // By default, the optimizer's.
};

// The defaults are PyTorch's.
struct AdamWOptions {
  double learning_rate = 0.001;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;

  // A parameter may be in one of these, or in none.
  std::vector<ParameterGroup> groups;
};

// Adam with decoupled weight decay, and parameter groups. A step is one pass
// over memory. Like PyTorch's, and unlike Adam, it computes in the parameter's
// own type. It gives Unimplemented on a GPU.
class AdamW final : public Optimizer {
 public:
  AdamW(Variables parameters, AdamWOptions options);

 private:
  absl::Status CheckOptions() const override;
  absl::StatusOr<std::vector<Tensor>> NewState(
      const Tensor& value) const override;
  absl::Status Update(const Tensor& value, const Tensor& grad,
                      absl::Span<const Tensor> state) const override;
  absl::Status UpdateParameter(size_t index, const Tensor& value,
                               const Tensor& grad,
                               absl::Span<const Tensor> state) const override;
  std::string StateName(size_t index) const override;
  bool IsElementwise() const override { return true; }
  bool DecaysWeights() const override;

  AdamWOptions options_;

  // For each parameter, its index in `options_.groups`.
  absl::StatusOr<std::vector<std::optional<size_t>>> group_of_;
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPTIMIZERS_H_
