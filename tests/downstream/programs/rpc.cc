#include <iostream>

#include "tandem/autograd/distributed/context.h"
#include "tandem/autograd/ops.h"

int main() {
  namespace distributed = tandem::autograd::distributed;
  using tandem::autograd::Variable;
  const auto agent = tandem::c10d::rpc::Agent::Create().value();
  const auto runtime = distributed::Runtime::Create(*agent).value();
  if (!agent->Register("square", [](const Variable& x) { return x * x; })
           .ok()) {
    return 1;
  }
  agent->Start();
  {
    float values[] = {4};
    const auto x =
        Variable::Parameter(tandem::Tensor::Borrow(absl::MakeSpan(values)));
    const distributed::ScopedContext context(runtime);
    const Variable y =
        agent->Call<Variable>(1 - agent->rank(), "square", x).Wait().value();
    if (!context.Backward(y).ok()) return 1;
    std::cout << "gradient " << *context.grad(x).value().data<float>() << '\n';
  }
  return agent->Shutdown().ok() ? 0 : 1;
}
