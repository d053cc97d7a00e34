#ifndef TANDEM_EXAMPLES_TRAIN_PROGRESS_BAR_H_
#define TANDEM_EXAMPLES_TRAIN_PROGRESS_BAR_H_

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"

namespace example {

// Draws on standard output if that is a terminal, and erases itself at the end.
class ProgressBar {
 public:
  ProgressBar(std::string label, int64_t steps, bool wanted)
      : label_(std::move(label)),
        steps_(steps),
        visible_(wanted && isatty(STDOUT_FILENO) != 0) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Draw(""); }

  void Update(int64_t done) {
    const int64_t filled = done * kWidth / steps_;
    if (std::exchange(filled_, filled) == filled) return;
    Draw(absl::StrFormat("%s [%-*s] %d/%d ", label_, kWidth,
                         std::string(filled, '#'), done, steps_));
  }

 private:
  static constexpr int kWidth = 40;

  void Draw(const std::string& text) const {
    if (!visible_) return;
    // With wrapping off, a narrow terminal cuts the line short.
    absl::PrintF("\r\033[K\033[?7l%s\033[?7h", text);
    std::fflush(stdout);
  }

  const std::string label_;
  const int64_t steps_;
  const bool visible_;
  int64_t filled_ = -1;
};

}  // namespace example

#endif  // TANDEM_EXAMPLES_TRAIN_PROGRESS_BAR_H_
