#include "tandem/tools/replay/plot.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "nlohmann/json.hpp"

namespace tandem::replay {
namespace {

// The position and size of the plotting area within the image, in pixels.
constexpr int kLeft = 80;
constexpr int kTop = 50;
constexpr int kWidth = 800;
constexpr int kHeight = 340;
constexpr int kBottom = kTop + kHeight;

constexpr char kReservedColour[] = "#f0b860";
constexpr char kLiveColour[] = "#2f6fb0";

// Returns `bytes` as text that is valid in XML, which allows neither control
// characters nor invalid UTF-8.
std::string EscapeForXml(std::string_view bytes) {
  using nlohmann::json;
  // A round trip through JSON replaces invalid UTF-8 with U+FFFD.
  std::string text = json::parse(
      json(bytes).dump(-1, ' ', false, json::error_handler_t::replace));
  std::replace_if(
      text.begin(), text.end(), [](unsigned char byte) { return byte < ' '; },
      ' ');
  return absl::StrReplaceAll(text, {{"&", "&amp;"},
                                    {"<", "&lt;"},
                                    {">", "&gt;"},
                                    {"\uFFFE", "?"},
                                    {"\uFFFF", "?"}});
}

// Formats a size in the largest unit that fits, as in "1.5 GiB".
std::string FormatBytes(size_t bytes) {
  constexpr std::array<const char*, 5> kUnits = {"B", "KiB", "MiB", "GiB",
                                                 "TiB"};
  size_t unit = 0;
  while (unit + 1 < kUnits.size() && bytes >> (10 * (unit + 1)) > 0) ++unit;
  return absl::StrFormat(
      "%g %s", std::ldexp(bytes, -10 * static_cast<int>(unit)), kUnits[unit]);
}

// Returns an SVG element that draws `text`, which must need no escaping.
std::string SvgText(double x, double y, const char* anchor,
                    const std::string& text) {
  return absl::StrFormat("<text x='%.1f' y='%.1f' text-anchor='%s'>%s</text>\n",
                         x, y, anchor, text);
}

// Returns an SVG path that fills the area under one `series`, live or reserved.
// The top of the plotting area stands for `axis_top_bytes`.
std::string SvgArea(absl::Span<const MemoryUsage> usage,
                    size_t MemoryUsage::* series, size_t axis_top_bytes,
                    const char* colour) {
  const size_t columns = std::min<size_t>(usage.size(), kWidth);
  std::string path = absl::StrFormat("M%d %d", kLeft, kBottom);
  for (size_t column = 0; column < columns; ++column) {
    size_t highest = 0;
    for (size_t i = column * usage.size() / columns;
         i < (column + 1) * usage.size() / columns; ++i) {
      highest = std::max(highest, usage[i].*series);
    }
    absl::StrAppendFormat(&path, "V%.1fH%.1f",
                          kBottom - 1.0 * kHeight * highest / axis_top_bytes,
                          kLeft + (column + 1.0) * kWidth / columns);
  }
  return absl::StrFormat("<path d='%sV%dZ' fill='%s'/>\n", path, kBottom,
                         colour);
}

// Returns a coloured square with `name` beside it, at `x` below the plot.
std::string SvgLegendEntry(int x, const char* colour, const char* name) {
  return absl::StrFormat(
             "<rect x='%d' y='%d' width='12' height='12' fill='%s'/>\n", x,
             kBottom + 31, colour) +
         SvgText(x + 18, kBottom + 42, "start", name);
}

}  // namespace

std::string PlotAsSvg(std::string_view title,
                      absl::Span<const MemoryUsage> usage) {
  size_t peak = 1;
  for (const MemoryUsage& point : usage) peak = std::max(peak, point.reserved);
  // Divide the vertical axis into at most eight intervals of a power of two.
  const size_t byte_tick = std::bit_ceil((peak + 7) / 8);
  const size_t axis_top_bytes = (peak + byte_tick - 1) / byte_tick * byte_tick;

  std::string svg = absl::StrFormat(
      "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' "
      "font-family='sans-serif' font-size='13'>\n"
      "<rect width='100%%' height='100%%' fill='white'/>\n<text x='%d' y='30' "
      "font-size='16'>%s</text>\n",
      kLeft + kWidth + 40, kBottom + 60, kLeft, EscapeForXml(title));
  for (size_t bytes = 0; bytes <= axis_top_bytes; bytes += byte_tick) {
    const double y = kBottom - 1.0 * kHeight * bytes / axis_top_bytes;
    absl::StrAppendFormat(&svg, "<path d='M%d %.1fh%d' stroke='#ddd'/>\n",
                          kLeft, y, kWidth);
    svg += SvgText(kLeft - 8, y + 4, "end", FormatBytes(bytes));
  }
  svg +=
      SvgArea(usage, &MemoryUsage::reserved, axis_top_bytes, kReservedColour) +
      SvgArea(usage, &MemoryUsage::live, axis_top_bytes, kLiveColour);

  // Label the horizontal axis every 1, 5, 10, 50, ... steps: the first of those
  // that makes about ten intervals or fewer.
  size_t step_tick = 1;
  for (bool five = true; usage.size() / step_tick > 10; five = !five) {
    step_tick *= five ? 5 : 2;
  }
  for (size_t step = 0; step <= usage.size(); step += step_tick) {
    svg +=
        SvgText(kLeft + 1.0 * kWidth * step / std::max<size_t>(usage.size(), 1),
                kBottom + 18, "middle", std::to_string(step));
  }
  return svg +
         SvgText(kLeft + kWidth, kBottom + 42, "end", "allocations and frees") +
         SvgLegendEntry(kLeft, kLiveColour, "live") +
         SvgLegendEntry(kLeft + 80, kReservedColour, "reserved") + "</svg>\n";
}

}  // namespace tandem::replay
