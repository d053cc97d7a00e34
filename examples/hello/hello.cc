#include <iostream>

#include "tandem/c10d/c10d.h"
#include "tandem/core/status.h"

absl::Status Sum() {
  TANDEM_ASSIGN_OR_RETURN(const auto group, tandem::c10d::InitProcessGroup());
  int sum[] = {group.rank() + 1};
  const auto tensor = tandem::Tensor::Borrow(absl::MakeSpan(sum));
  TANDEM_RETURN_IF_ERROR(group.AllReduce(tensor).Wait());
  std::cout << "the sum is " << sum[0] << '\n';
  return absl::OkStatus();
}

int main() {
  const absl::Status status = Sum();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
