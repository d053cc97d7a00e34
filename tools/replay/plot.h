#ifndef TANDEM_TOOLS_REPLAY_PLOT_H_
#define TANDEM_TOOLS_REPLAY_PLOT_H_

#include <string>
#include <string_view>

#include "absl/types/span.h"
#include "tandem/tools/replay/replay.h"

namespace tandem::replay {

// Returns an SVG image of the live and the reserved memory after each step.
// Where several steps share a pixel column it draws the highest, so no peak is
// lost. `title` may be any bytes.
std::string PlotAsSvg(std::string_view title,
                      absl::Span<const MemoryUsage> usage);

}  // namespace tandem::replay

#endif  // TANDEM_TOOLS_REPLAY_PLOT_H_
