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

// Runs a program under test as a child process, and reads its standard output
// and standard error as one stream. The destructor kills the program. If the
// test fails, the output that was read is printed when it ends.
//
// Thread-compatible.
class Command {
 public:
  // How the program ended, and all that it wrote.
  struct Ending {
    // The exit code as a shell reports it, with 128 plus the number of a fatal
    // signal; or -1 if the program did not end in time.
    int code;
    std::string output;
  };

  // Starts `command`, a program and its arguments, with `environment` on top of
  // this process's. Throws if it cannot, which fails the test.
  explicit Command(std::vector<std::string> command,
                   std::map<std::string, std::string> environment = {});
  ~Command();

  Process& process() { return *process_; }

  // Returns the program's child processes, each with a pidfd that becomes
  // readable when that child ends.
  std::map<pid_t, Fd> Children() const;

  // Reads until the output contains `text`. Returns false if the output ends
  // first, or pauses for longer than kPatience.
  bool ReadUntil(std::string_view text);

  // Reads the output to its end, and waits for the program to exit. A process
  // that the program left behind keeps the output open, which gives code -1.
  Ending Finish();

 private:
  // Appends the next piece of output to `output_`. Returns false at the end of
  // the output, or if nothing arrives within kPatience.
  bool ReadMore();

  Fd pipe_;
  // Whether every writer has closed the pipe.
  bool ended_ = false;
  std::string output_;
  std::optional<Process> process_;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_HARNESS_PROCESS_COMMAND_H_
