#ifndef TANDEM_TOOLS_REPLAY_PLOT_H_
#define TANDEM_TOOLS_REPLAY_PLOT_H_

#include <string>
#include <string_view>

#include "absl/types/span.h"
#include "tandem/tools/replay/replay.h"

namespace tandem::replay {

// Draws live and reserved memory by step, as an SVG image. Where steps
// outnumber pixels it draws the highest, so no peak is lost. `title` may be any
// bytes.
std::string PlotAsSvg(std::string_view title, absl::Span<const Level> levels);

}  // namespace tandem::replay

#endif  // TANDEM_TOOLS_REPLAY_PLOT_H_
