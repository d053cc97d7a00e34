#ifndef TANDEM_TESTS_HARNESS_PROCESS_COMMAND_H_
#define TANDEM_TESTS_HARNESS_PROCESS_COMMAND_H_

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/core/os/fd.h"
#include "tandem/core/os/process.h"

namespace tandem::test {

// A program under test, with its standard output and error read as one stream.
// It is killed when this is destroyed. Its output is shown if the test fails.
class Command {
 public:
  struct Ending {
    int code;  // As a shell reports it; -1 if it did not end in time.
    std::string output;
  };

  explicit Command(std::vector<std::string> command,
                   std::map<std::string, std::string> environment = {});
  ~Command();

  Process& process() { return *process_; }

  // Descriptors for its child processes, each readable once that child has
  // ended.
  std::map<pid_t, Fd> Children() const;

  // Returns whether `text` appeared before the output ended.
  bool ReadUntil(std::string_view text);

  // Waits for the program to exit and for its output to end, which a process
  // that it left behind would prevent.
  Ending Finish();

 private:
  bool ReadMore();

  Fd pipe_;
  bool ended_ = false;
  std::string output_;
  std::optional<Process> process_;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_HARNESS_PROCESS_COMMAND_H_
