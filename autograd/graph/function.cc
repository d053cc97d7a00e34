#include "tandem/autograd/function.h"

#include <algorithm>
#include <string>

#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/ops/operation.h"

namespace tandem::autograd {
namespace {

using internal::Saved;

// What is remembered of a value, to check or make its gradient.
struct Form {
  explicit Form(const Tensor& value)
      : shape(value.shape().begin(), value.shape().end()),
        dtype(value.dtype()),
        op_context(OpContext::Of(value)) {}

  bool Fits(const Tensor& gradient) const {
    return gradient.shape() == shape && gradient.dtype() == dtype &&
           gradient.storage().stream().device() == op_context.stream.device();
  }

  Dims shape;
  DType dtype;
  OpContext op_context;
};

std::vector<Form> FormsOf(absl::Span<const Variable> variables) {
  std::vector<Form> forms;
  for (const Variable& variable : variables) {
    forms.emplace_back(variable.value());
  }
  return forms;
}

// Makes a value that is ready on `stream` ready on its own.
void Publish(const Tensor& value, const Stream& stream) {
  const Stream home = value.storage().stream();
  if (home == stream || stream.is_cpu()) return;
  value.RecordStream(stream);
  stream.Record().WaitOn(home);
}

// Stands between a gradient and what it was made from, where that is not known
// well enough to differentiate.
class NoSecondDerivative final : public engine::Node {
 public:
  NoSecondDerivative(std::string_view name, engine::Edges sources)
      : Node(std::move(sources)), name_(name) {}

  std::string_view name() const override { return name_; }

 private:
  absl::Status Apply(engine::Step& /*step*/) override {
    return Unimplemented("this function has no second derivative");
  }

  const std::string name_;
};

class FunctionNode final : public engine::Node {
 public:
  FunctionNode(std::unique_ptr<Function> function, engine::Edges edges,
               const Function::ForwardContext& context,
               absl::Span<const Variable> inputs, const Variables& results)
      : Node(std::move(edges), static_cast<int>(results.size()),
             context.stream),
        name_(function->name()),
        turn_(function->is_collective() ? NextTurn() : 0),
        function_(std::move(function)),
        inputs_(FormsOf(inputs)),
        results_(FormsOf(results)) {
    for (const Variable& value : context.saved) {
      const auto is_it = [&](const Variable& other) {
        return other.IsSameAs(value);
      };
      const auto result = std::ranges::find_if(results, is_it);
      saved_.push_back(
          result == results.end() || std::ranges::any_of(inputs, is_it)
              ? Saved::Operand(value)
              : Saved::Result(value.value(), result - results.begin()));
    }
  }

  std::string_view name() const override { return name_; }

 private:
  absl::Status Apply(engine::Step& step) override {
    const BackwardScope scope(step, *this);
    const OpContext here = {stream()};
    Variables saved;
    for (const Saved& each : saved_) {
      TANDEM_RETURN_IF_ERROR(saved.emplace_back(each.Load(this)).status());
      here.Use(saved.back().value());
    }
    TANDEM_ASSIGN_OR_RETURN(const Variables gradients, TakeGradients(step));
    std::vector<bool> needs(inputs_.size());
    for (size_t i = 0; i < needs.size(); ++i) needs[i] = step.Needs(i);

    const bool is_opaque =
        internal::mode.records && !function_->has_second_derivative();
    internal::mode.records &= !is_opaque;
    TANDEM_ASSIGN_OR_RETURN(
        Function::InputGradients given,
        function_->Backward({stream(), std::move(saved), needs, step.pass()},
                            gradients));
    if (given.size() != inputs_.size()) {
      return InvalidArgument("it gave %d gradients for %d inputs", given.size(),
                             inputs_.size());
    }
    const engine::Edge barrier =
        is_opaque ? Barrier(gradients) : engine::Edge();
    for (size_t i = 0; i < given.size(); ++i) {
      if (!needs[i] || !given[i]) continue;
      TANDEM_RETURN_IF_ERROR(CheckFit(i, *given[i]));
      Publish(given[i]->value(), stream());
      if (is_opaque) given[i] = Variable::Computed(given[i]->value(), barrier);
      step.operands()[i] = std::move(*given[i]).ToGradient();
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Variables> TakeGradients(engine::Step& step) const {
    Variables gradients;
    for (size_t i = 0; i < results_.size(); ++i) {
      if (Ref<engine::Gradient>& gradient = step.results()[i]) {
        gradients.push_back(Variable::FromGradient(std::move(gradient)));
      } else {
        const Form& form = results_[i];
        TANDEM_ASSIGN_OR_RETURN(Tensor zeros,
                                form.op_context.New(form.shape, form.dtype));
        form.op_context.stream.Fill(zeros.data(), 0, zeros.nbytes());
        gradients.push_back(Variable::Constant(std::move(zeros)));
      }
      OpContext{stream()}.Use(gradients.back().value());
    }
    return gradients;
  }

  engine::Edge Barrier(const Variables& gradients) const {
    engine::Edges sources(edges().begin(), edges().end());
    for (const Variable& gradient : gradients) {
      sources.push_back(gradient.edge());
    }
    return {MakeRef<NoSecondDerivative>(name_, std::move(sources))};
  }

  absl::Status CheckFit(size_t input, const Variable& gradient) const {
    TANDEM_RETURN_IF_ERROR(gradient.status());
    const Form& form = inputs_[input];
    if (form.Fits(gradient.value())) return absl::OkStatus();
    return InvalidArgument("it gave %s as the gradient of input %d, %s%s on %s",
                           DescribeWithDevice(gradient.value()), input,
                           NameOf(form.dtype), ShapeToString(form.shape),
                           form.op_context.stream.device().name());
  }

  void ReleaseSaved() override {
    saved_.clear();
    function_.reset();
  }

  uint64_t turn() const override { return turn_; }
  bool RunsWithoutGradient() const override { return turn_ != 0; }

  const std::string name_;
  const uint64_t turn_;
  std::unique_ptr<Function> function_;
  const std::vector<Form> inputs_;
  const std::vector<Form> results_;
  std::vector<Saved> saved_;
};

absl::StatusOr<Variables> RunForward(Function& function,
                                     Function::ForwardContext& context,
                                     absl::Span<const Variable> inputs) {
  for (const Variable& input : inputs)
    OpContext{context.stream}.Use(input.value());
  const internal::Override<internal::Mode> scope(
      internal::mode, {.records = false, .stream = &context.stream});
  TANDEM_ASSIGN_OR_RETURN(Variables results, CatchExceptions([&] {
                            return function.Forward(context, inputs);
                          }));
  if (std::ssize(results) != function.num_results()) {
    return InvalidArgument("it gave %d results, and num_results() is %d",
                           results.size(), function.num_results());
  }
  for (const Variables* values : {&results, &context.saved}) {
    for (const Variable& value : *values) {
      TANDEM_RETURN_IF_ERROR(value.status());
      const auto is_it = [&](const Variable& input) {
        return input.IsSameAs(value);
      };
      if (std::ranges::none_of(inputs, is_it)) {
        Publish(value.value(), context.stream);
      }
    }
  }
  return results;
}

absl::StatusOr<Variables> TryCall(std::unique_ptr<Function> function,
                                  absl::Span<const Variable> inputs,
                                  const engine::Edges& edges) {
  absl::Status skipped;
  std::vector<const Variable*> operands;
  Stream stream;
  bool is_tracked = false;
  for (const Variable& input : inputs) {
    skipped.Update(input.status());
    internal::WatchOperand(input);
    if (internal::mode.records) {
      skipped.Update(
          Annotate(VariableAccess::CheckIntact(input), function->name()));
      is_tracked |= input.requires_grad();
    }
    if (stream.is_cpu()) stream = StreamFor(input.value());
    operands.push_back(&input);
  }
  if (!skipped.ok()) {
    function->OnSkipped(skipped);
    return skipped;
  }

  Function::ForwardContext context = {stream};
  absl::StatusOr<Variables> results = RunForward(*function, context, inputs);
  TANDEM_RETURN_IF_ERROR(Annotate(results.status(), function->name()));
  for (const Variable& result : *results) {
    if (!internal::mode.checks_nan || !CheckReal(result.value()).ok()) continue;
    TANDEM_RETURN_IF_ERROR(
        CheckNoNan(function->name(), result.value(), operands));
  }
  Ref<engine::Node> node;
  if (is_tracked) {
    node = MakeRef<FunctionNode>(std::move(function), edges, context, inputs,
                                 *results);
  }
  for (int i = 0; i < std::ssize(*results); ++i) {
    const Tensor& value = (*results)[i].value();
    (*results)[i] =
        Variable::Computed(value, {CheckReal(value).ok() ? node : nullptr, i});
  }
  return results;
}

}  // namespace

Variables Call(std::unique_ptr<Function> function,
               absl::Span<const Variable> inputs) {
  engine::Edges edges;
  for (const Variable& input : inputs) edges.push_back(input.edge());
  if (function == nullptr || function->num_results() < 1) {
    return {FailedFrom(
        InvalidArgument("Call: the function is null, or has no results"),
        edges)};
  }
  const int count = function->num_results();
  absl::StatusOr<Variables> results =
      TryCall(std::move(function), inputs, edges);
  if (results.ok()) return *std::move(results);
  return Variables(count, FailedFrom(results.status(), edges));
}

}  // namespace tandem::autograd
