#include "tandem/autograd/named_parameters.h"

#include <utility>

#include "tandem/core/status.h"

namespace tandem::autograd::nn {

absl::Status NamedParameters::Add(const std::string& name, Tensor value) {
  if (name.empty()) return InvalidArgument("a parameter's name is empty");
  if (indices_.contains(name)) {
    return InvalidArgument("there is already a parameter called %s", name);
  }
  Variable parameter = Variable::Parameter(std::move(value), name);
  TANDEM_RETURN_IF_ERROR(parameter.status());
  indices_[name] = names_.size();
  names_.push_back(name);
  variables_.push_back(std::move(parameter));
  return absl::OkStatus();
}

Variable NamedParameters::operator[](std::string_view name) const {
  const auto found = indices_.find(name);
  if (found != indices_.end()) return variables_[found->second];
  return Variable::Failed(absl::NotFoundError(
      absl::StrFormat("there is no parameter called %s", name)));
}

std::map<std::string, Tensor> NamedParameters::tensors() const {
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, index] : indices_) {
    tensors[name] = variables_[index].value();
  }
  return tensors;
}

}  // namespace tandem::autograd::nn
