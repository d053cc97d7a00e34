// Implements autograd/backward.h and graph/roots.h.

#include "tandem/autograd/backward.h"

#include <utility>

#include "tandem/autograd/graph/first_error.h"
#include "tandem/autograd/graph/roots.h"
#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/ops/operation.h"
#include "tandem/core/status.h"

namespace tandem::autograd {
namespace {

// Returns the first error that any of `outputs`, their gradients or `inputs`
// carries.
absl::Status FirstErrorOf(absl::Span<const Output> outputs,
                          absl::Span<const Variable> inputs = {}) {
  FirstError first;
  for (const Output& output : outputs) {
    first.Update(output.value);
    if (output.gradient) first.Update(*output.gradient);
  }
  for (const Variable& input : inputs) first.Update(input);
  return first.status();
}

// Returns the gradient with which a pass starts at `output`: the one that the
// caller gave, or else 1.
absl::StatusOr<Variable> InitialGradient(const Output& output) {
  const Tensor& value = output.value.value();
  if (!output.value.requires_grad()) {
    return InvalidArgument("this %s depends on no parameter", value.Describe());
  }
  if (output.gradient) {
    TANDEM_RETURN_IF_ERROR(CheckGradient(*output.gradient, value));
    return *output.gradient;
  }
  if (value.numel() != 1) {
    return InvalidArgument("the loss must have one element, and is %s",
                           value.Describe());
  }
  TANDEM_ASSIGN_OR_RETURN(
      Tensor one, OpContext::Of(value).Full(value.shape(), value.dtype(), 1));
  return Variable::Constant(std::move(one));
}

// Creates the engine's pass for `outputs`. `name` is the public function's, for
// error messages.
//
// An invalid output still yields a pass, which has already failed. Running it
// tells the leaves of the failure, so that data-parallel peers do not wait for
// gradients that will never come.
absl::StatusOr<std::shared_ptr<engine::Pass>> CreatePass(
    const char* name, absl::Span<const Output> outputs,
    const std::optional<Stream>& stream, engine::Options options) {
  if (outputs.empty()) return InvalidArgument("%s: there is no output", name);
  std::vector<engine::Root> roots;
  const absl::Status status = AddRootsOf(name, outputs, roots);
  options.stream = stream.value_or(StreamFor(outputs[0].value.value()));
  options.check_nan = internal::mode.checks_nan;
  TANDEM_ASSIGN_OR_RETURN(
      std::shared_ptr<engine::Pass> pass,
      engine::Pass::Create(std::move(roots), std::move(options)));
  if (!status.ok()) pass->Fail(status);
  return pass;
}

std::vector<engine::Edge> EdgesOf(absl::Span<const Variable> variables) {
  std::vector<engine::Edge> edges;
  for (const Variable& variable : variables) edges.push_back(variable.edge());
  return edges;
}

}  // namespace

absl::Status AddRootsOf(const char* name, absl::Span<const Output> outputs,
                        std::vector<engine::Root>& roots) {
  absl::Status status = FirstErrorOf(outputs);
  for (const Output& output : outputs) {
    status.Update(Annotate(VariableAccess::CheckIntact(output.value), name));
    absl::StatusOr<Variable> gradient =
        status.ok() ? InitialGradient(output) : Variable();
    status.Update(Annotate(gradient.status(), name));
    roots.push_back(
        {output.value.edge(),
         gradient.ok() ? std::move(*gradient).ToGradient() : nullptr});
  }
  return status;
}

absl::StatusOr<std::shared_ptr<engine::Pass>> PrepareBackward(
    absl::Span<const Output> outputs, const BackwardOptions& options) {
  if (const absl::Status checked = CheckParameters(options.inputs);
      !checked.ok()) {
    TANDEM_RETURN_IF_ERROR(FirstErrorOf(outputs, options.inputs));
    return Annotate(checked, "Backward: its inputs");
  }
  return CreatePass("Backward", outputs, options.stream,
                    {.keep_graph = options.keep_graph,
                     .inputs = EdgesOf(options.inputs),
                     .run_inputs = true});
}

absl::Status Backward(absl::Span<const Output> outputs,
                      const BackwardOptions& options) {
  TANDEM_ASSIGN_OR_RETURN(const auto pass, PrepareBackward(outputs, options));
  return pass->Run().status();
}

absl::Status Backward(const Variable& loss, const BackwardOptions& options) {
  const Output output = {loss};
  return Backward({&output, 1}, options);
}

absl::StatusOr<Variables> Gradients(absl::Span<const Output> outputs,
                                    absl::Span<const Variable> inputs,
                                    const GradientOptions& options) {
  if (inputs.empty()) return InvalidArgument("Gradients: there is no input");
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].status().ok() || !inputs[i].requires_grad()) {
      TANDEM_RETURN_IF_ERROR(FirstErrorOf(outputs, inputs));
      return InvalidArgument("Gradients: input %d is a constant", i);
    }
  }
  TANDEM_ASSIGN_OR_RETURN(const auto pass,
                          CreatePass("Gradients", outputs, options.stream,
                                     {.keep_graph = options.keep_graph,
                                      .create_graph = options.create_graph,
                                      .inputs = EdgesOf(inputs)}));
  TANDEM_ASSIGN_OR_RETURN(engine::Gradients captured, pass->Run());
  Variables gradients;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& input = inputs[i].value();
    if (captured[i]) {
      // The gradient may be the very one that the caller gave for an output,
      // and so have a history even without create_graph.
      const Variable gradient = Variable::FromGradient(std::move(captured[i]));
      TANDEM_RETURN_IF_ERROR(gradient.status());
      gradients.push_back(options.create_graph ? gradient : gradient.Detach());
    } else if (options.allow_unused) {
      TANDEM_ASSIGN_OR_RETURN(
          Tensor zeros,
          OpContext::Of(input).Full(input.shape(), input.dtype(), 0));
      gradients.push_back(Variable::Constant(std::move(zeros)));
    } else {
      return InvalidArgument(
          "Gradients: no output depends on input %d, a %s; allow_unused would "
          "give it zeros",
          i, input.Describe());
    }
  }
  return gradients;
}

absl::StatusOr<Variables> Gradients(const Variable& loss,
                                    absl::Span<const Variable> inputs,
                                    const GradientOptions& options) {
  const Output output = {loss};
  return Gradients({&output, 1}, inputs, options);
}

}  // namespace tandem::autograd
