#include "tandem/autograd/autograd.h"

#include <iostream>

int main() {
  float values[] = {3};
  const auto x = tandem::autograd::Variable::Parameter(
      tandem::Tensor::Borrow(absl::MakeSpan(values)));
  if (!Backward(MatMul(x, x)).ok()) return 1;
  std::cout << "gradient " << *x.grad()->data<float>() << '\n';
}
