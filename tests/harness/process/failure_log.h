#ifndef TANDEM_TESTS_HARNESS_PROCESS_FAILURE_LOG_H_
#define TANDEM_TESTS_HARNESS_PROCESS_FAILURE_LOG_H_

#include <string>

namespace tandem::test {

// Keeps `text` until the current test ends, and prints it under `title` if the
// test failed. Call it from the test's own thread.
void ShowIfTestFails(const std::string& title, const std::string& text);

}  // namespace tandem::test

#endif  // TANDEM_TESTS_HARNESS_PROCESS_FAILURE_LOG_H_
