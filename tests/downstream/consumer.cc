// Uses each component once: rank r differentiates x * x at r + 1, and the ranks
// average their gradients.

#include <iostream>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/autograd.h"
#include "tandem/c10d/c10d.h"

int main() {
  using tandem::autograd::Variable;
  const auto group = tandem::c10d::InitProcessGroup().value();
  const auto allocator =
      tandem::allocator::CachingAllocator::Create(tandem::Device::Cpu())
          .value();
  const auto value =
      tandem::Tensor::Empty({1}, tandem::DType::kFloat32, allocator).value();
  *value.data<float>() = static_cast<float>(group.rank() + 1);

  const Variable x = Variable::Parameter(value);
  absl::Status status = Backward(x * x);
  if (status.ok()) {
    status =
        group.AllReduce(*x.grad(), tandem::c10d::ReduceOp::kAverage).Wait();
  }
  if (!status.ok()) {
    std::cerr << status << '\n';
    return 1;
  }
  std::cout << "gradient " << *x.grad()->data<float>() << '\n';
}
