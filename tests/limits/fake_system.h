#ifndef TANDEM_TESTS_LIMITS_FAKE_SYSTEM_H_
#define TANDEM_TESTS_LIMITS_FAKE_SYSTEM_H_

#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "gtest/gtest.h"

namespace tandem::test {

// A temporary folder that stands in for "/", with fake files of /proc and /sys.
class FakeSystem {
 public:
  // `files` maps each file's absolute path to its content.
  explicit FakeSystem(const std::map<std::string, std::string>& files) {
    for (const auto& [name, content] : files) {
      const std::filesystem::path path = root_ + name;
      std::filesystem::create_directories(path.parent_path());
      std::ofstream(path) << content << '\n';
    }
  }
  ~FakeSystem() { std::filesystem::remove_all(root_); }

  const std::string& root() const { return root_; }

 private:
  const std::string root_ = ::testing::TempDir() + "fake-system";
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_LIMITS_FAKE_SYSTEM_H_
