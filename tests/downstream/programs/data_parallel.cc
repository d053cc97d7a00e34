#include "tandem/autograd/ddp/data_parallel.h"

#include <iostream>

#include "tandem/autograd/backward.h"
#include "tandem/autograd/ops.h"
#include "tandem/c10d/c10d.h"

int main() {
  const auto group = tandem::c10d::InitProcessGroup().value();
  float values[] = {1};
  const auto x = tandem::autograd::Variable::Parameter(
      tandem::Tensor::Borrow(absl::MakeSpan(values)));
  const auto parallel =
      tandem::autograd::ddp::DataParallel::Create(group, {x}).value();
  if (!Backward(x * group.rank()).ok()) return 1;
  std::cout << "average " << *x.grad()->data<float>() << '\n';
}
