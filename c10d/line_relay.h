#ifndef TANDEM_C10D_LINE_RELAY_H_
#define TANDEM_C10D_LINE_RELAY_H_

#include <string>
#include <utility>

#include "tandem/core/os/fd.h"

namespace tandem::c10d {

// Copies a pipe to a descriptor in whole lines, each with a prefix, so that the
// output of several processes does not mix within a line. A line of more than
// 64 KiB is split.
//
// Thread-compatible.
class LineRelay {
 public:
  // `source` is nonblocking.
  LineRelay(Fd source, int destination, std::string prefix)
      : source_(std::move(source)),
        destination_(destination),
        prefix_(std::move(prefix)) {}

  // Negative once the pipe has ended.
  int fd() const { return source_.get(); }

  // Copies some of what has arrived. Returns whether there was any.
  bool Pump();

  // Copies the rest, an unfinished last line too, and closes the pipe.
  void Finish();

 private:
  void WriteLines(bool unfinished_too);

  Fd source_;
  int destination_;
  std::string prefix_;
  std::string pending_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LINE_RELAY_H_
