#ifndef TANDEM_EXAMPLES_TRAIN_PROGRESS_BAR_H_
#define TANDEM_EXAMPLES_TRAIN_PROGRESS_BAR_H_

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_format.h"

namespace example {

// A one-line progress bar on standard output, which erases itself when it is
// destroyed. It draws nothing unless it is enabled and the output is a
// terminal that understands escape codes.
class ProgressBar {
 public:
  ProgressBar(std::string label, int64_t steps, bool enabled)
      : label_(std::move(label)),
        steps_(steps),
        visible_(enabled && CanDraw()) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Draw(""); }

  // Shows that `done` of the steps have finished. Redraws only if the bar
  // grows.
  void Update(int64_t done) {
    const int64_t filled = done * kWidth / steps_;
    if (std::exchange(filled_, filled) == filled) return;
    Draw(absl::StrFormat("%s [%-*s] %d/%d ", label_, kWidth,
                         std::string(filled, '#'), done, steps_));
  }

 private:
  // The length of the bar, in characters.
  static constexpr int kWidth = 40;

  // A launcher whose own output is a file gives its ranks a "dumb" terminal.
  static bool CanDraw() {
    const char* type = std::getenv("TERM");
    return isatty(STDOUT_FILENO) != 0 &&
           (type == nullptr || std::string_view(type) != "dumb");
  }

  // Replaces the terminal's current line with `text`.
  void Draw(const std::string& text) const {
    if (!visible_) return;
    // The escape codes clear the line, and turn wrapping off while printing, so
    // that a narrow terminal cuts the line short instead of scrolling.
    absl::PrintF("\r\033[K\033[?7l%s\033[?7h", text);
    std::fflush(stdout);
  }

  const std::string label_;
  const int64_t steps_;
  const bool visible_;
  // How many characters of the bar were filled when it was last drawn.
  int64_t filled_ = -1;
};

}  // namespace example

#endif  // TANDEM_EXAMPLES_TRAIN_PROGRESS_BAR_H_
