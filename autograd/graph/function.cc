// Implements autograd/function.h: runs a user's Function, and adapts it to the
// engine as a node.

#include "tandem/autograd/function.h"

#include <algorithm>
#include <compare>
#include <optional>
#include <string>

#include "absl/container/inlined_vector.h"
#include "tandem/autograd/graph/first_error.h"
#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/ops/operation.h"

namespace tandem::autograd {
namespace {

using internal::SavedValue;

// The shape, type, stream and allocator of a value. They are enough to check or
// create its gradient, without keeping the value alive.
struct TensorSpec {
  explicit TensorSpec(const Tensor& value)
      : shape(value.shape().begin(), value.shape().end()),
        dtype(value.dtype()),
        op_context(OpContext::Of(value)) {}

  // Returns whether `gradient` has this shape, type and device.
  bool Matches(const Tensor& gradient) const {
    return gradient.shape() == shape && gradient.dtype() == dtype &&
           gradient.storage().stream().device() == op_context.stream.device();
  }

  Dims shape;
  DType dtype;
  OpContext op_context;
};

std::vector<TensorSpec> SpecsOf(absl::Span<const Variable> variables) {
  std::vector<TensorSpec> specs;
  for (const Variable& variable : variables) {
    specs.emplace_back(variable.value());
  }
  return specs;
}

// Finds Variables in a list, in logarithmic time. A short list takes no
// allocation, as it would with a hash table.
class VariableIndex {
 public:
  explicit VariableIndex(absl::Span<const Variable> list) {
    for (const Variable& variable : list) {
      entries_.push_back({VariableAccess::IdentityOf(variable),
                          static_cast<int>(entries_.size())});
    }
    std::ranges::sort(entries_);
  }

  // Returns the first position at which the list has `variable`, if any.
  std::optional<int> Find(const Variable& variable) const {
    const void* const identity = VariableAccess::IdentityOf(variable);
    const auto found = std::ranges::lower_bound(entries_, Entry{identity, 0});
    if (found == entries_.end() || found->identity != identity) {
      return std::nullopt;
    }
    return found->position;
  }

 private:
  struct Entry {
    auto operator<=>(const Entry&) const = default;

    const void* identity;
    int position;
  };

  absl::InlinedVector<Entry, 8> entries_;
};

// Orders the stream of the memory of `value` after `stream`, on which the value
// was computed. The rest of autograd expects a tensor to be ready on its own
// stream.
void MakeReadyOnOwnStream(const Tensor& value, const Stream& stream) {
  const Stream own_stream = value.storage().stream();
  if (own_stream == stream || stream.is_cpu()) return;
  value.RecordStream(stream);
  tandem::internal::OrderStreams(stream, own_stream);
}

// The history of the gradients that a Function with no second derivative has
// computed under create_graph. A pass that reaches this node fails, instead of
// silently treating those gradients as constants.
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

// The node of one call of a Function. It owns the function and its saved values
// until ReleaseSaved.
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
        input_specs_(SpecsOf(inputs)),
        result_specs_(SpecsOf(results)) {
    // A saved result gets this node as its history when it is loaded. An input
    // that the function returned unchanged keeps the history that it has.
    const VariableIndex input_index(inputs);
    const VariableIndex result_index(results);
    for (const Variable& value : context.saved) {
      const std::optional<int> result = result_index.Find(value);
      saved_.push_back(!result || input_index.Find(value)
                           ? SavedValue::Operand(value)
                           : SavedValue::Result(value.value(), *result));
    }
  }

  std::string_view name() const override { return name_; }

 private:
  // Calls Function::Backward, and checks and passes on the gradients that it
  // returns.
  absl::Status Apply(engine::Step& step) override {
    const BackwardScope scope(step, *this);
    const OpContext op_context = {stream()};
    Variables saved;
    for (const SavedValue& each : saved_) {
      TANDEM_RETURN_IF_ERROR(saved.emplace_back(each.Load(this)).status());
      op_context.WaitAndRecordUse(saved.back().value());
    }
    TANDEM_ASSIGN_OR_RETURN(const Variables gradients,
                            TakeResultGradients(step));
    std::vector<bool> needs(input_specs_.size());
    for (size_t i = 0; i < needs.size(); ++i) needs[i] = step.Needs(i);

    // If the pass creates a graph but Backward cannot be differentiated, record
    // nothing inside it, and give its gradients a history that fails instead.
    const bool blocks_second_derivative =
        internal::mode.records && !function_->has_second_derivative();
    internal::mode.records &= !blocks_second_derivative;
    TANDEM_ASSIGN_OR_RETURN(
        Function::InputGradients given,
        function_->Backward({stream(), std::move(saved), needs, step.pass()},
                            gradients));
    if (given.size() != input_specs_.size()) {
      return InvalidArgument("it gave %d gradients for %d inputs", given.size(),
                             input_specs_.size());
    }
    const engine::Edge refusing_edge =
        blocks_second_derivative ? NewNoSecondDerivativeEdge(gradients)
                                 : engine::Edge();
    for (size_t i = 0; i < given.size(); ++i) {
      if (!needs[i] || !given[i]) continue;
      TANDEM_RETURN_IF_ERROR(CheckInputGradient(i, *given[i]));
      MakeReadyOnOwnStream(given[i]->value(), stream());
      if (blocks_second_derivative) {
        given[i] = Variable::Computed(given[i]->value(), refusing_edge);
      }
      step.operands()[i] = std::move(*given[i]).ToGradient();
    }
    return absl::OkStatus();
  }

  // Moves the results' gradients out of `step`, with zeros for those that are
  // null, and makes them ready on the node's stream.
  absl::StatusOr<Variables> TakeResultGradients(engine::Step& step) const {
    Variables gradients;
    for (size_t i = 0; i < result_specs_.size(); ++i) {
      if (Ref<engine::Gradient>& gradient = step.results()[i]) {
        gradients.push_back(Variable::FromGradient(std::move(gradient)));
        TANDEM_RETURN_IF_ERROR(gradients.back().status());
      } else {
        const TensorSpec& spec = result_specs_[i];
        TANDEM_ASSIGN_OR_RETURN(Tensor zeros,
                                spec.op_context.New(spec.shape, spec.dtype));
        spec.op_context.stream.Fill(zeros.data(), 0, zeros.nbytes());
        gradients.push_back(Variable::Constant(std::move(zeros)));
      }
      OpContext{stream()}.WaitAndRecordUse(gradients.back().value());
    }
    return gradients;
  }

  // Returns an edge to a new NoSecondDerivative node. That node leads to all
  // that the inputs' gradients depend on, which is the inputs and `gradients`,
  // so that pruning cannot skip it.
  engine::Edge NewNoSecondDerivativeEdge(const Variables& gradients) const {
    engine::Edges sources(edges().begin(), edges().end());
    for (const Variable& gradient : gradients) {
      sources.push_back(gradient.edge());
    }
    return {MakeRef<NoSecondDerivative>(name_, std::move(sources))};
  }

  // Fails unless `gradient` has the shape, type and device of that input.
  absl::Status CheckInputGradient(size_t input,
                                  const Variable& gradient) const {
    TANDEM_RETURN_IF_ERROR(gradient.status());
    const TensorSpec& spec = input_specs_[input];
    if (spec.Matches(gradient.value())) return absl::OkStatus();
    return InvalidArgument("it gave %s as the gradient of input %d, %s%s on %s",
                           DescribeWithDevice(gradient.value()), input,
                           NameOf(spec.dtype), ShapeToString(spec.shape),
                           spec.op_context.stream.device().name());
  }

  void ReleaseSaved() override {
    saved_.clear();
    function_.reset();
  }

  uint64_t turn() const override { return turn_; }
  bool RunsWithoutGradient() const override { return turn_ != 0; }

  const std::string name_;
  const uint64_t turn_;  // Not 0 only for a collective.
  std::unique_ptr<Function> function_;
  const std::vector<TensorSpec> input_specs_;
  const std::vector<TensorSpec> result_specs_;
  std::vector<SavedValue> saved_;
};

// Calls Function::Forward on `context.stream` with recording off, and checks
// what it returns and saves. Makes each new value ready on its own stream.
absl::StatusOr<Variables> RunForward(Function& function,
                                     Function::ForwardContext& context,
                                     absl::Span<const Variable> inputs) {
  for (const Variable& input : inputs) {
    OpContext{context.stream}.WaitAndRecordUse(input.value());
  }
  const internal::Override<internal::Mode> scope(
      internal::mode, {.records = false,
                       .stream = &context.stream,
                       .key_source = internal::mode.key_source});
  TANDEM_ASSIGN_OR_RETURN(Variables results, CatchExceptions([&] {
                            return function.Forward(context, inputs);
                          }));
  if (std::ssize(results) != function.num_results()) {
    return InvalidArgument("it gave %d results, and num_results() is %d",
                           results.size(), function.num_results());
  }
  const VariableIndex input_index(inputs);
  for (const Variables* values : {&results, &context.saved}) {
    for (const Variable& value : *values) {
      TANDEM_RETURN_IF_ERROR(value.status());
      if (!input_index.Find(value)) {
        MakeReadyOnOwnStream(value.value(), context.stream);
      }
    }
  }
  return results;
}

// Does the work of Call, but returns an error as a status: checks the inputs,
// runs the function, and gives the results a node if any input needs a
// gradient. `operands` point to `inputs`.
absl::StatusOr<Variables> TryCall(std::unique_ptr<Function> function,
                                  absl::Span<const Variable> inputs,
                                  absl::Span<const Variable* const> operands) {
  FirstError first_error;
  for (const Variable& input : inputs) first_error.Update(input);
  absl::Status inputs_status = first_error.status();
  Stream stream;
  bool is_tracked = false;
  for (const Variable& input : inputs) {
    internal::WatchOperand(input);
    if (internal::mode.records) {
      inputs_status.Update(
          Annotate(VariableAccess::CheckIntact(input), function->name()));
      is_tracked |= input.requires_grad();
    }
    if (stream.is_cpu()) stream = StreamFor(input.value());
  }
  if (!inputs_status.ok()) {
    function->OnSkipped(inputs_status);
    return inputs_status;
  }

  Function::ForwardContext context = {stream};
  absl::StatusOr<Variables> results = RunForward(*function, context, inputs);
  TANDEM_RETURN_IF_ERROR(Annotate(results.status(), function->name()));
  for (const Variable& result : *results) {
    if (!internal::mode.checks_nan ||
        !CheckDifferentiableType(result.value()).ok()) {
      continue;
    }
    TANDEM_RETURN_IF_ERROR(
        CheckNoNan(function->name(), result.value(), operands));
  }
  Ref<engine::Node> node;
  if (is_tracked) {
    engine::Edges edges;
    for (const Variable& input : inputs) edges.push_back(input.edge());
    node = MakeRef<FunctionNode>(std::move(function), std::move(edges), context,
                                 inputs, *results);
  }
  for (int i = 0; i < std::ssize(*results); ++i) {
    const Tensor& value = (*results)[i].value();
    (*results)[i] = Variable::Computed(
        value, {CheckDifferentiableType(value).ok() ? node : nullptr, i});
  }
  return results;
}

}  // namespace

Variables Call(std::unique_ptr<Function> function,
               absl::Span<const Variable> inputs) {
  std::vector<const Variable*> operands;
  for (const Variable& input : inputs) operands.push_back(&input);
  if (function == nullptr || function->num_results() < 1) {
    return {FailedWithHistory(
        InvalidArgument("Call: the function is null, or has no results"),
        operands)};
  }
  const int count = function->num_results();
  absl::StatusOr<Variables> results =
      TryCall(std::move(function), inputs, operands);
  if (results.ok()) return *std::move(results);
  return Variables(count, FailedWithHistory(results.status(), operands));
}

}  // namespace tandem::autograd
