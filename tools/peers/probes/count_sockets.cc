// One rank of `tools/compare scale`. It uses its group, and then prints how
// many sockets its process holds. Run it under //tools/launch, which hosts the
// store; TANDEM_BACKEND chooses the backend.

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <system_error>

#include "absl/strings/str_format.h"
#include "tandem/c10d/c10d.h"
#include "tandem/core/program.h"

namespace tandem {
namespace {

// Counts sockets of every kind, including listeners and the store's connection.
// The standard streams belong to the launcher, and are left out.
int CountSockets() {
  int count = 0;
  for (const auto& fd : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    if (std::stoi(fd.path().filename()) > STDERR_FILENO &&
        fd.is_socket(closed)) {
      ++count;
    }
  }
  return count;
}

absl::Status UseGroupAndCount(const CommandLine& /*line*/) {
  TANDEM_ASSIGN_OR_RETURN(const auto group, c10d::InitProcessGroup());
  // Some connections are made on first use, and a large tensor takes another
  // algorithm than a small one.
  for (const int64_t count : {2, 1 << 18}) {
    TANDEM_ASSIGN_OR_RETURN(const Tensor tensor,
                            Tensor::Empty({count}, DType::kFloat32));
    std::fill_n(tensor.data<float>(), count, 0.0F);
    TANDEM_RETURN_IF_ERROR(group.AllReduce(tensor).Wait());
    TANDEM_RETURN_IF_ERROR(group.Broadcast(tensor, 0).Wait());
  }
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  absl::PrintF("sockets: %d\n", CountSockets());
  // No rank may close its connections before all have counted.
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  return group.Close();
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  return tandem::RunProgram(
      argc, argv,
      {.usage = "Prints how many sockets a rank holds, for tools/compare."},
      tandem::UseGroupAndCount);
}
