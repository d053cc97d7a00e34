#include "tandem/tests/conformance/suite.h"

#include <cstring>
#include <numeric>

namespace tandem::test {
namespace {

// Returns a CPU tensor with the shape and type of `like` that borrows `bytes`.
Tensor HostViewOf(std::string_view bytes, const Tensor& like) {
  // An empty string's bytes need not be aligned.
  const void* data = bytes.empty() ? nullptr : bytes.data();
  return Tensor::View(Storage::Borrow(const_cast<void*>(data), bytes.size()),
                      like.shape(), like.dtype())
      .value();
}

}  // namespace

std::string BytesIn(const Tensor& tensor) {
  std::string bytes(tensor.nbytes(), '\0');
  EXPECT_OK(HostViewOf(bytes, tensor)
                .CopyFrom(tensor, tensor.storage().stream())
                .Wait());
  return bytes;
}

std::vector<int> IntsIn(const Tensor& tensor) {
  const std::string bytes = BytesIn(tensor);
  std::vector<int> values(tensor.numel());
  bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
  return values;
}

void Overwrite(const Tensor& tensor, std::string_view bytes) {
  EXPECT_OK(
      tensor.CopyFrom(HostViewOf(bytes, tensor), tensor.storage().stream())
          .Wait());
}

Player::Player(const Rank& rank, int backend_index)
    : Rank(rank),
      backend(BackendsUnderTest()[backend_index]),
      allocator(device.is_cpu()
                    ? Allocator()
                    : allocator::CachingAllocator::Create(device).value()) {}

c10d::ProcessGroup Player::NewGroup(std::string name,
                                    absl::Duration timeout) const {
  return Join({.timeout = timeout,
               .name = std::move(name),
               .backend = backend.factory(*this),
               .creation_timeout = kPatience})
      .value();
}

Tensor Player::Ints(const std::vector<int>& values) const {
  Tensor tensor =
      Tensor::Empty({std::ssize(values)}, DType::kInt32, allocator).value();
  Overwrite(tensor,
            {reinterpret_cast<const char*>(values.data()), tensor.nbytes()});
  return tensor;
}

Tensor Player::Counting(int count, int first) const {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), first);
  return Ints(values);
}

// Runs every case on every backend, with the backend's name as the suffix.
INSTANTIATE_TEST_SUITE_P(
    , BackendTest,
    ::testing::Range(0, static_cast<int>(BackendsUnderTest().size())),
    [](const auto& test) { return BackendsUnderTest()[test.param].name; });

}  // namespace tandem::test
