#include <iostream>

#include "tandem/c10d/c10d.h"

int main() {
  const auto group = tandem::c10d::InitProcessGroup().value();
  int sum[] = {group.rank() + 1};
  const auto tensor = tandem::Tensor::Borrow(absl::MakeSpan(sum));
  const absl::Status status = group.AllReduce(tensor).Wait();
  std::cout << status << ": the sum is " << sum[0] << '\n';
  return status.ok() ? 0 : 1;
}
