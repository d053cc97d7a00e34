#include "tandem/autograd/grad_check.h"

#include <cmath>
#include <random>
#include <vector>

#include "tandem/autograd/backward.h"
#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/operation.h"

namespace tandem::autograd {
namespace {

using Subject = std::function<Variable(absl::Span<const Variable>)>;

absl::StatusOr<std::vector<double>> Read(const Tensor& tensor) {
  TANDEM_ASSIGN_OR_RETURN(const Tensor copy, OpContext().Copy(tensor));
  return VisitReal(copy, [&]<typename T>(std::type_identity<T>) {
    return std::vector<double>(copy.data<T>(), copy.data<T>() + copy.numel());
  });
}

// A new parameter like `like`.
Variable Write(const std::vector<double>& values, const Tensor& like) {
  const absl::StatusOr<Tensor> tensor =
      VisitReal(like, [&]<typename T>(std::type_identity<T>) {
        const std::vector<T> typed(values.begin(), values.end());
        return OpContext::Of(like).Copy(
            *Tensor::Borrow(absl::MakeSpan(typed)).Reshape(like.shape()));
      });
  return tensor.ok() ? Variable::Parameter(*tensor)
                     : Variable::Failed(tensor.status());
}

// Zeros, if the result depends on no input.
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
        Write(std::vector<double>(input.value().numel()), input.value())
            .Detach());
  }
  return zeros;
}

// The gradients of `subject` as one vector, with the weights as a last input.
Subject Derived(const Subject& subject) {
  return [&subject](absl::Span<const Variable> all) {
    const absl::Span<const Variable> inputs = all.first(all.size() - 1);
    absl::StatusOr<Variables> gradients = WeightedGradients(
        subject(inputs), all.back(), inputs, /*create_graph=*/true);
    if (!gradients.ok()) return Variable::Failed(gradients.status());
    for (Variable& gradient : *gradients) gradient = Reshape(gradient, {-1});
    return Concatenate(*gradients, 0);
  };
}

absl::Status Check(const Subject& subject, Variables inputs, int order,
                   const GradCheckOptions& options) {
  const Variable result = subject(inputs);
  TANDEM_RETURN_IF_ERROR(result.status());
  TANDEM_RETURN_IF_ERROR(CheckReal(result.value()));
  std::mt19937 random(order);
  std::vector<double> weights(result.value().numel());
  // Few bits, so that float32 holds them exactly.
  for (double& weight : weights) {
    weight = (512.0 + random() % 1024) / (random() % 2 ? 1024 : -1024);
  }
  const Variable seed = Write(weights, result.value());
  TANDEM_ASSIGN_OR_RETURN(
      const Variables gradients,
      WeightedGradients(result, seed, inputs, /*create_graph=*/false));

  for (size_t i = 0; i < inputs.size(); ++i) {
    TANDEM_ASSIGN_OR_RETURN(const std::vector<double> claimed,
                            Read(gradients[i].value()));
    TANDEM_ASSIGN_OR_RETURN(const std::vector<double> values,
                            Read(inputs[i].value()));
    const auto evaluate =
        [&](size_t element,
            double shift) -> absl::StatusOr<std::vector<double>> {
      std::vector<double> shifted = values;
      shifted[element] += shift;
      Variables moved = inputs;
      moved[i] = Write(shifted, inputs[i].value());
      const Variable other = subject(moved);
      TANDEM_RETURN_IF_ERROR(CheckGradient(other, result.value()));
      return Read(other.value());
    };
    for (size_t element = 0; element < values.size(); ++element) {
      TANDEM_ASSIGN_OR_RETURN(const auto above,
                              evaluate(element, options.step));
      TANDEM_ASSIGN_OR_RETURN(const auto below,
                              evaluate(element, -options.step));
      double measured = 0;
      for (size_t j = 0; j < weights.size(); ++j) {
        measured += weights[j] * (above[j] - below[j]) / (2 * options.step);
      }
      if (!(std::abs(measured - claimed[element]) <=
            options.tolerance * (1 + std::abs(measured)))) {
        return FailedPrecondition(
            "at order %d, element %d of input %d has the gradient %.9g, and "
            "differences give %.9g",
            order, element, i, claimed[element], measured);
      }
    }
  }
  if (order == options.order) return absl::OkStatus();
  inputs.push_back(seed);
  return Check(Derived(subject), std::move(inputs), order + 1, options);
}

}  // namespace

absl::Status GradCheck(const Subject& function, absl::Span<const Tensor> inputs,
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
                      TANDEM_RETURN_IF_ERROR(CheckReal(input));
                      TANDEM_ASSIGN_OR_RETURN(const auto values, Read(input));
                      parameters.push_back(Write(values, input));
                    }
                    return Check(function, std::move(parameters), 1, options);
                  }),
                  "GradCheck");
}

}  // namespace tandem::autograd
