// What the test files of this package share. They compile as one unit, so the
// names in their anonymous namespaces must differ.

#ifndef TANDEM_TESTS_COMPATIBILITY_V0_1_0_HELPERS_H_
#define TANDEM_TESTS_COMPATIBILITY_V0_1_0_HELPERS_H_

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tandem/c10d/c10d.h"
#include "tandem/core/future.h"
#include "tandem/core/tensor.h"

namespace tandem::compatibility {

// For waits that must succeed. Only a failing test ever waits this long.
inline constexpr absl::Duration kTimeout = absl::Seconds(30);

inline ::testing::AssertionResult Succeeds(const absl::Status& status) {
  return ::testing::AssertionResult(status.ok()) << status;
}

// Waits for `future`, and checks its status.
inline ::testing::AssertionResult Succeeds(const Future<>& future) {
  return Succeeds(future.Wait());
}

// Returns a new one-dimensional float32 tensor of `values`.
inline Tensor Floats(const std::vector<float>& values) {
  return Tensor::Borrow(absl::MakeSpan(values)).Clone().value();
}

// Checks that the elements of a float32 tensor, in row-major order, are within
// 0.001 of `expected`.
inline ::testing::AssertionResult Holds(const Tensor& tensor,
                                        const std::vector<float>& expected) {
  const Tensor dense = tensor.Contiguous().value();
  const std::vector<float> actual(dense.data<float>(),
                                  dense.data<float>() + dense.numel());
  const auto is_near = [](float a, float b) { return std::abs(a - b) < 1e-3; };
  return ::testing::AssertionResult(std::equal(actual.begin(), actual.end(),
                                               expected.begin(), expected.end(),
                                               is_near))
         << "it holds " << ::testing::PrintToString(actual);
}

// Returns a group whose only rank is this process.
inline c10d::ProcessGroup GroupOfOne(const c10d::BackendFactory& backend) {
  return c10d::ProcessGroup::Create(
             {.rank = 0,
              .size = 1,
              .store = std::make_shared<c10d::MemoryStore>(),
              .backend = backend})
      .value();
}

inline std::string ReadFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Returns a path in the test's temporary folder at which there is no file yet.
inline std::string NewPath(const std::string& name) {
  std::string path = ::testing::TempDir() + name;
  std::remove(path.c_str());
  return path;
}

}  // namespace tandem::compatibility

#endif  // TANDEM_TESTS_COMPATIBILITY_V0_1_0_HELPERS_H_
