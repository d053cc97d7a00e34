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

// The frame of the data, in pixels.
constexpr int kLeft = 80;
constexpr int kTop = 50;
constexpr int kWidth = 800;
constexpr int kHeight = 340;
constexpr int kBottom = kTop + kHeight;

constexpr char kReservedColour[] = "#f0b860";
constexpr char kLiveColour[] = "#2f6fb0";

// XML allows neither control characters nor broken UTF-8.
std::string AsXmlText(std::string_view bytes) {
  using nlohmann::json;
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

std::string InUnits(size_t bytes) {
  constexpr std::array<const char*, 5> kUnits = {"B", "KiB", "MiB", "GiB",
                                                 "TiB"};
  size_t unit = 0;
  while (unit + 1 < kUnits.size() && bytes >> (10 * (unit + 1)) > 0) ++unit;
  return absl::StrFormat(
      "%g %s", std::ldexp(bytes, -10 * static_cast<int>(unit)), kUnits[unit]);
}

std::string Label(double x, double y, const char* anchor,
                  const std::string& text) {
  return absl::StrFormat("<text x='%.1f' y='%.1f' text-anchor='%s'>%s</text>\n",
                         x, y, anchor, text);
}

std::string Area(absl::Span<const Level> levels, size_t Level::* series,
                 size_t top, const char* colour) {
  const size_t columns = std::min<size_t>(levels.size(), kWidth);
  std::string path = absl::StrFormat("M%d %d", kLeft, kBottom);
  for (size_t column = 0; column < columns; ++column) {
    size_t highest = 0;
    for (size_t i = column * levels.size() / columns;
         i < (column + 1) * levels.size() / columns; ++i) {
      highest = std::max(highest, levels[i].*series);
    }
    absl::StrAppendFormat(&path, "V%.1fH%.1f",
                          kBottom - 1.0 * kHeight * highest / top,
                          kLeft + (column + 1.0) * kWidth / columns);
  }
  return absl::StrFormat("<path d='%sV%dZ' fill='%s'/>\n", path, kBottom,
                         colour);
}

std::string Legend(int x, const char* colour, const char* name) {
  return absl::StrFormat(
             "<rect x='%d' y='%d' width='12' height='12' fill='%s'/>\n", x,
             kBottom + 31, colour) +
         Label(x + 18, kBottom + 42, "start", name);
}

}  // namespace

std::string PlotAsSvg(std::string_view title, absl::Span<const Level> levels) {
  size_t peak = 1;
  for (const Level& level : levels) peak = std::max(peak, level.reserved);
  const size_t byte_tick = std::bit_ceil((peak + 7) / 8);
  const size_t top = (peak + byte_tick - 1) / byte_tick * byte_tick;

  std::string svg = absl::StrFormat(
      "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' "
      "font-family='sans-serif' font-size='13'>\n"
      "<rect width='100%%' height='100%%' fill='white'/>\n<text x='%d' y='30' "
      "font-size='16'>%s</text>\n",
      kLeft + kWidth + 40, kBottom + 60, kLeft, AsXmlText(title));
  for (size_t bytes = 0; bytes <= top; bytes += byte_tick) {
    const double y = kBottom - 1.0 * kHeight * bytes / top;
    absl::StrAppendFormat(&svg, "<path d='M%d %.1fh%d' stroke='#ddd'/>\n",
                          kLeft, y, kWidth);
    svg += Label(kLeft - 8, y + 4, "end", InUnits(bytes));
  }
  svg += Area(levels, &Level::reserved, top, kReservedColour) +
         Area(levels, &Level::live, top, kLiveColour);

  size_t step_tick = 1;  // 1, 5, 10, 50 and so on.
  for (bool five = true; levels.size() / step_tick > 10; five = !five) {
    step_tick *= five ? 5 : 2;
  }
  for (size_t step = 0; step <= levels.size(); step += step_tick) {
    svg +=
        Label(kLeft + 1.0 * kWidth * step / std::max<size_t>(levels.size(), 1),
              kBottom + 18, "middle", std::to_string(step));
  }
  return svg +
         Label(kLeft + kWidth, kBottom + 42, "end", "allocations and frees") +
         Legend(kLeft, kLiveColour, "live") +
         Legend(kLeft + 80, kReservedColour, "reserved") + "</svg>\n";
}

}  // namespace tandem::replay
