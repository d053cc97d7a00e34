#include "tandem/tests/harness/process/failure_log.h"

#include "absl/strings/str_format.h"
#include "gtest/gtest.h"

namespace tandem::test {
namespace {

// Collects text during a test, and prints it at the end if the test failed.
class FailureLog : public ::testing::EmptyTestEventListener {
 public:
  void Add(const std::string& title, const std::string& text) {
    absl::StrAppendFormat(&log_, "---- %s ----\n%s\n", title, text);
  }

  void OnTestEnd(const ::testing::TestInfo& test) override {
    if (test.result()->Failed()) absl::PrintF("%s", log_);
    log_.clear();
  }

 private:
  std::string log_;
};

}  // namespace

void ShowIfTestFails(const std::string& title, const std::string& text) {
  static FailureLog* const log = [] {
    auto* listener = new FailureLog;
    // GoogleTest takes ownership of the listener.
    ::testing::UnitTest::GetInstance()->listeners().Append(listener);
    return listener;
  }();
  if (!text.empty()) log->Add(title, text);
}

}  // namespace tandem::test
