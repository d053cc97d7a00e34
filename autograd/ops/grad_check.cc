// Implements autograd/grad_check.h. A higher order is checked by treating the
// gradient of the order below as a function, and checking its first derivative.

#include "tandem/autograd/grad_check.h"

#include <cmath>
#include <random>
#include <vector>

#include "tandem/autograd/backward.h"
#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/operation.h"

namespace tandem::autograd {
namespace {

using TestedFunction = std::function<Variable(absl::Span<const Variable>)>;

// Returns the elements of a tensor on any device, in row-major order.
absl::StatusOr<std::vector<double>> ReadElements(const Tensor& tensor) {
  TANDEM_ASSIGN_OR_RETURN(const Tensor copy, OpContext().Copy(tensor));
  return VisitFloatType(copy, [&]<typename T>(std::type_identity<T>) {
    return std::vector<double>(copy.data<T>(), copy.data<T>() + copy.numel());
  });
}

// Returns a new parameter that holds `values`, with the shape, type, stream and
// allocator of `like`.
Variable MakeParameter(const std::vector<double>& values, const Tensor& like) {
  const absl::StatusOr<Tensor> tensor =
      VisitFloatType(like, [&]<typename T>(std::type_identity<T>) {
        const std::vector<T> typed(values.begin(), values.end());
        return OpContext::Of(like).Copy(
            *Tensor::Borrow(absl::MakeSpan(typed)).Reshape(like.shape()));
      });
  return tensor.ok() ? Variable::Parameter(*tensor)
                     : Variable::Failed(tensor.status());
}

// Returns the gradient of Sum(result * weights) for each of `inputs`. It is
// zeros for an input that the result does not depend on.
absl::StatusOr<Variables> WeightedGradients(const Variable& result,
                                            const Variable& weights,
                                            absl::Span<const Variable> inputs,
                                            bool create_graph) {
  TANDEM_RETURN_IF_ERROR(result.status());
  if (result.requires_grad()) {
    return Gradients({{result, weights}}, inputs,
                     {.create_graph = create_graph, .allow_unused = true});
  }
  Variables zeros;
  for (const Variable& input : inputs) {
    zeros.push_back(
        MakeParameter(std::vector<double>(input.value().numel()), input.value())
            .Detach());
  }
  return zeros;
}

// Returns a function that computes the WeightedGradients of `function`,
// concatenated into one vector. It takes the weights as an additional last
// input. `function` must outlive it.
TestedFunction GradientFunction(const TestedFunction& function) {
  return [&function](absl::Span<const Variable> all) {
    const absl::Span<const Variable> inputs = all.first(all.size() - 1);
    absl::StatusOr<Variables> gradients = WeightedGradients(
        function(inputs), all.back(), inputs, /*create_graph=*/true);
    if (!gradients.ok()) return Variable::Failed(gradients.status());
    for (Variable& gradient : *gradients) gradient = Reshape(gradient, {-1});
    return Concatenate(*gradients, 0);
  };
}

// Compares the first derivative of `function` at `inputs` with central
// differences, and then recurses until options.order. `order` is the order of
// that derivative in terms of the user's function.
absl::Status CheckFromOrder(const TestedFunction& function, Variables inputs,
                            int order, const GradCheckOptions& options) {
  const Variable result = function(inputs);
  TANDEM_RETURN_IF_ERROR(result.status());
  TANDEM_RETURN_IF_ERROR(CheckDifferentiableType(result.value()));
  std::mt19937 random(order);
  std::vector<double> weights(result.value().numel());
  // Each weight has a magnitude from 0.5 to 1.5, and so few bits that float32
  // holds it exactly.
  for (double& weight : weights) {
    weight = (512.0 + random() % 1024) / (random() % 2 ? 1024 : -1024);
  }
  const Variable weight_parameter = MakeParameter(weights, result.value());
  TANDEM_ASSIGN_OR_RETURN(const Variables gradients,
                          WeightedGradients(result, weight_parameter, inputs,
                                            /*create_graph=*/false));

  for (size_t i = 0; i < inputs.size(); ++i) {
    TANDEM_ASSIGN_OR_RETURN(const std::vector<double> analytic,
                            ReadElements(gradients[i].value()));
    TANDEM_ASSIGN_OR_RETURN(const std::vector<double> values,
                            ReadElements(inputs[i].value()));
    // Returns the function's result with one element of input i moved by
    // `shift`.
    const auto evaluate =
        [&](size_t element,
            double shift) -> absl::StatusOr<std::vector<double>> {
      std::vector<double> shifted = values;
      shifted[element] += shift;
      Variables moved = inputs;
      moved[i] = MakeParameter(shifted, inputs[i].value());
      const Variable other = function(moved);
      TANDEM_RETURN_IF_ERROR(CheckGradient(other, result.value()));
      return ReadElements(other.value());
    };
    for (size_t element = 0; element < values.size(); ++element) {
      TANDEM_ASSIGN_OR_RETURN(const auto above,
                              evaluate(element, options.step));
      TANDEM_ASSIGN_OR_RETURN(const auto below,
                              evaluate(element, -options.step));
      double numerical = 0;
      for (size_t j = 0; j < weights.size(); ++j) {
        numerical += weights[j] * (above[j] - below[j]) / (2 * options.step);
      }
      if (!(std::abs(numerical - analytic[element]) <=
            options.tolerance * (1 + std::abs(numerical)))) {
        return FailedPrecondition(
            "at order %d, element %d of input %d has the gradient %.9g, and "
            "differences give %.9g",
            order, element, i, analytic[element], numerical);
      }
    }
  }
  if (order == options.order) return absl::OkStatus();
  inputs.push_back(weight_parameter);
  return CheckFromOrder(GradientFunction(function), std::move(inputs),
                        order + 1, options);
}

}  // namespace

absl::Status GradCheck(const TestedFunction& function,
                       absl::Span<const Tensor> inputs,
                       const GradCheckOptions& options) {
  if (inputs.empty() || options.order < 1 || !(options.step > 0) ||
      !(options.tolerance >= 0)) {
    return InvalidArgument(
        "GradCheck: it needs an input, and an order, a step and a tolerance "
        "that are positive");
  }
  const GradScope scope;
  return Annotate(CatchExceptions([&] {
                    Variables parameters;
                    for (const Tensor& input : inputs) {
                      TANDEM_RETURN_IF_ERROR(CheckDifferentiableType(input));
                      TANDEM_ASSIGN_OR_RETURN(const auto values,
                                              ReadElements(input));
                      parameters.push_back(MakeParameter(values, input));
                    }
                    return CheckFromOrder(function, std::move(parameters), 1,
                                          options);
                  }),
                  "GradCheck");
}

}  // namespace tandem::autograd
