// Implements autograd/variable.h and graph/variable_access.h.

#include "tandem/autograd/variable.h"

#include <array>
#include <atomic>

#include "absl/container/flat_hash_map.h"
#include "tandem/autograd/engine/engine.h"
#include "tandem/autograd/graph/first_error.h"
#include "tandem/autograd/graph/leaf.h"
#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/operation.h"
#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/status.h"

namespace tandem::autograd {
namespace {

// An id that Node::AddHook never returns, so that RemoveHook ignores it.
constexpr int kNoHook = 0;

// Returns whether a checkpointed function is being called for the second time.
// Hooks are not added then, since the first call has added them already.
bool IsRecomputing() {
  return internal::mode.checkpoint != nullptr &&
         internal::mode.checkpoint->is_recomputing();
}

// Returns `tensor` with a storage that counts changes. Borrowed memory has no
// version, so it is given an owner that frees nothing.
absl::StatusOr<Tensor> WithVersion(const Tensor& tensor) {
  const Storage& storage = tensor.storage();
  if (!storage.is_borrowed() || tensor.numel() == 0) return tensor;
  return Tensor::View(Storage::Wrap(storage.data(), storage.size(), nullptr),
                      tensor.shape(), tensor.strides(),
                      tensor.data<char>() - static_cast<char*>(storage.data()),
                      tensor.dtype());
}

// Returns the value() of every Variable that carries an error.
Tensor FailedValue() {
  // All bits set are a NaN both as a float and as a double.
  alignas(double) static constexpr std::array<unsigned char, 8> kNan = {
      0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF};
  return *Tensor::View(Storage::Borrow(kNan.data(), kNan.size()), {0},
                       DType::kFloat32);
}

}  // namespace

Variable Variable::Constant(Tensor value) {
  return Variable(MakeRef<State>(std::move(value), engine::Edge()));
}

Variable Variable::Parameter(Tensor value, std::string_view name) {
  absl::Status status = CheckDifferentiableType(value);
  status.Update(value.CheckWritable());
  absl::StatusOr<Tensor> versioned = status.ok() ? WithVersion(value) : status;
  if (!versioned.ok()) {
    return Failed(Annotate(
        versioned.status(),
        absl::StrFormat("Parameter%s%s", name.empty() ? "" : " ", name)));
  }
  value = *std::move(versioned);
  const Ref<Leaf> leaf = MakeRef<Leaf>(value, name);
  Variable parameter = Computed(std::move(value), {leaf});
  parameter.state_->leaf = leaf.get();
  parameter.state_->is_guarded = false;
  return parameter;
}

Variable Variable::Computed(Tensor value, engine::Edge edge) {
  return Variable(MakeRef<State>(std::move(value), std::move(edge)));
}

Variable Variable::Failed(absl::Status error, engine::Edge edge) {
  static constinit std::atomic<uint64_t> errors_so_far = 0;
  auto state = MakeRef<State>(FailedValue(), std::move(edge));
  state->error_order = errors_so_far.fetch_add(1, std::memory_order_relaxed);
  state->status = error.ok()
                      ? InvalidArgument("Variable::Failed was given no error")
                      : std::move(error);
  return Variable(std::move(state));
}

const Variable::State& Variable::Unassigned() {
  static const State* const state = [] {
    Variable failed =
        Failed(FailedPrecondition("this Variable was never assigned"));
    // This error arises only when the Variable is used, so any other is older.
    failed.state_->error_order = UINT64_MAX;
    return failed.state_.release();
  }();
  return *state;
}

// No shape suits all code. The extents that are usually widths are large, so
// that a quotient of one is not 0. The others are 1, so that a tensor of this
// shape can still be allocated: it has 2^24 elements.
absl::Span<const int64_t> Variable::FailedShape() {
  static constexpr auto kShape = [] {
    std::array<int64_t, 64> shape = {};
    shape.fill(1);
    shape[1] = shape[2] = shape[3] = shape.back() = 64;
    return shape;
  }();
  return kShape;
}

void Variable::Evaluate() {
  absl::StatusOr<Tensor> whole = state_->deferred->Evaluate();
  *this = whole.ok() ? Constant(*std::move(whole)) : Failed(whole.status());
}

Variable Variable::Detach() const {
  if (status().ok()) return Constant(value());
  FirstError error;
  error.Update(*this);
  return error.ToVariable();
}

std::optional<Tensor> Variable::grad() const {
  return state().leaf != nullptr ? state().leaf->grad() : std::nullopt;
}

void Variable::ClearGrad() const {
  if (state().leaf != nullptr) state().leaf->Clear();
}

absl::StatusOr<int> Variable::OnGradient(
    std::function<Variable(const Variable&)> hook) const {
  TANDEM_RETURN_IF_ERROR(status());
  if (!requires_grad()) {
    return InvalidArgument("OnGradient: this %s is a constant",
                           value().Describe());
  }
  if (IsRecomputing()) return kNoHook;
  // The node owns the hook, so the hook refers to it by a plain pointer: a Ref
  // would be a cycle.
  const auto replace = [hook = std::move(hook), node = edge().node.get(),
                        result = edge().result](engine::Step& step) {
    Ref<engine::Gradient>& slot = step.results()[result];
    if (!slot) return absl::OkStatus();
    const BackwardScope scope(step, *node);
    const Variable given = FromGradient(slot);
    TANDEM_RETURN_IF_ERROR(given.status());
    Variable returned = hook(given);
    TANDEM_RETURN_IF_ERROR(CheckGradient(returned, given.value()));
    slot = std::move(returned).ToGradient();
    return absl::OkStatus();
  };
  return edge().node->AddHook(engine::Node::When::kBefore, replace);
}

absl::StatusOr<int> Variable::OnAccumulated(
    std::function<absl::Status()> hook) const {
  TANDEM_RETURN_IF_ERROR(Annotate(CheckParameters({*this}), "OnAccumulated"));
  if (IsRecomputing()) return kNoHook;
  return state().leaf->AddHook(
      engine::Node::When::kAfter,
      [hook = std::move(hook)](engine::Step&) { return hook(); });
}

void Variable::RemoveHook(int id) const {
  if (requires_grad()) edge().node->RemoveHook(id);
}

Variable VariableAccess::Defer(internal::DeferredGradient gradient) {
  Variable variable = Variable::Constant(Tensor());
  variable.state_->deferred =
      std::make_shared<internal::DeferredGradient>(std::move(gradient));
  return variable;
}

absl::Status VariableAccess::CheckIntact(const Variable& variable) {
  if (variable.state().IsIntact() || !variable.status().ok()) {
    return variable.status();
  }
  return FailedPrecondition(
      "the %s that %s made has been changed in place, which has no derivative",
      variable.value().Describe(), variable.edge().node->name());
}

absl::StatusOr<Ref<engine::Gradient>> Variable::State::Plus(
    Ref<Gradient> other, const Stream& stream) {
  const internal::DeferredGradient* const term =
      VariableAccess::DeferredOf(*other);
  if (deferred) {
    if (term != nullptr && IsUnique() && deferred->IsCheaperToAppend(*term)) {
      deferred->Append(*term);
      return Ref<Gradient>::Share(this);
    }
    return FromGradient(Ref<State>::Share(this))
        .state_->Plus(std::move(other), stream);
  }
  if (term != nullptr && status.ok() && IsWritable() &&
      value.storage().is_cpu()) {
    TANDEM_RETURN_IF_ERROR(term->WriteRows(value, 0, /*accumulate=*/true));
    return Ref<Gradient>::Share(this);
  }
  const Variable addend = FromGradient(std::move(other));
  // A user's engine::Node may have given a failed Variable as a gradient.
  TANDEM_RETURN_IF_ERROR(status);
  TANDEM_RETURN_IF_ERROR(addend.status());
  // Add in place if nothing else can see this gradient and there is no history
  // to record. Otherwise use operator+, which records one if needed.
  if (IsWritable() && !addend.requires_grad() &&
      value.storage().stream() == stream) {
    if (!stream.is_cpu()) OpContext{stream}.WaitAndRecordUse(addend.value());
    TANDEM_RETURN_IF_ERROR(kernels::CombineUnchecked(
        value, {{1, value}, {1, addend.value()}}, 0, stream));
    return Ref<Gradient>::Share(this);
  }
  const internal::Override<internal::Mode> scope(internal::mode,
                                                 {.stream = &stream});
  Variable sum = Variable(Ref<State>::Share(this)) + addend;
  TANDEM_RETURN_IF_ERROR(sum.status());
  return std::move(sum).ToGradient();
}

absl::StatusOr<bool> Variable::State::HasNan(const Stream& /*stream*/) const {
  if (!deferred) return autograd::HasNan(value);
  TANDEM_ASSIGN_OR_RETURN(const Tensor whole, deferred->Evaluate());
  return autograd::HasNan(whole);
}

absl::Status CheckParameters(absl::Span<const Variable> variables) {
  absl::flat_hash_map<const Leaf*, size_t> indices;
  for (size_t index = 0; index < variables.size(); ++index) {
    const Variable& variable = variables[index];
    TANDEM_RETURN_IF_ERROR(
        Annotate(variable.status(), absl::StrFormat("parameter %d", index)));
    if (VariableAccess::LeafOf(variable) == nullptr) {
      return InvalidArgument("variable %d was not made by Variable::Parameter",
                             index);
    }
    const size_t first =
        indices.try_emplace(VariableAccess::LeafOf(variable), index)
            .first->second;
    if (first != index) {
      return InvalidArgument("parameters %d and %d are the same: %s", first,
                             index, variable.edge().node->name());
    }
  }
  return absl::OkStatus();
}

std::string ToGraphviz(absl::Span<const Variable> variables) {
  engine::Edges edges;
  for (const Variable& variable : variables) edges.push_back(variable.edge());
  return engine::ToGraphviz(edges);
}

}  // namespace tandem::autograd
