#ifndef TANDEM_AUTOGRAD_NAMED_PARAMETERS_H_
#define TANDEM_AUTOGRAD_NAMED_PARAMETERS_H_

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd::nn {

// A model's parameters by name, in the order in which they were added. Add them
// in the order in which the model uses them: data-parallel training expects the
// first step's gradients in the reverse of that.
//
// Copies share the parameters. Thread-compatible.
class NamedParameters {
 public:
  // Makes `value` a parameter called `name`. Fails, and adds nothing, if the
  // name is empty or taken, or if Variable::Parameter refuses the value.
  absl::Status Add(const std::string& name, Tensor value);

  // Returns the parameter called `name`, or a Variable that carries NotFound.
  Variable operator[](std::string_view name) const;

  // names() and variables() have one entry for each parameter.
  const std::vector<std::string>& names() const { return names_; }
  const Variables& variables() const { return variables_; }

  // Returns the parameters' own tensors, to save or to load into: see
  // core/safetensors.h.
  std::map<std::string, Tensor> tensors() const;

 private:
  std::vector<std::string> names_;
  Variables variables_;
  std::map<std::string, size_t, std::less<>> indices_;
};

}  // namespace tandem::autograd::nn

#endif  // TANDEM_AUTOGRAD_NAMED_PARAMETERS_H_
