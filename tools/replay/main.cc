// The replay program: runs a trace of allocations on the caching allocator
// without touching memory, and prints how much memory the allocator reserved.
// docs/guides/allocator.md describes its flags and the format of a trace.

#include <array>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <system_error>

#include "absl/flags/flag.h"
#include "absl/strings/numbers.h"
#include "tandem/core/program.h"
#include "tandem/core/status.h"
#include "tandem/tools/replay/plot.h"
#include "tandem/tools/replay/replay.h"

ABSL_FLAG(std::string, trace, "",
          "The CSV file to replay, with the columns op, id, bytes and stream.");
ABSL_FLAG(std::string, limit_bytes, "",
          "The most memory that the allocator may hold. By default there is no "
          "limit.");
ABSL_FLAG(bool, segments, false,
          "Take memory in segments, as from cudaMalloc, instead of in pages.");
ABSL_FLAG(std::string, plot, "",
          "A file to draw live and reserved memory in, as SVG.");
ABSL_FLAG(std::string, report, "", "A file to write the results to, as JSON.");

namespace tandem::replay {
namespace {

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string content;
  std::array<char, 65536> buffer;
  while (file.read(buffer.data(), buffer.size()) || file.gcount() > 0) {
    content.append(buffer.data(), file.gcount());
  }
  if (!file.eof()) return SystemError("cannot read " + path);
  return content;
}

// Writes `content` to `path`, but refuses to overwrite the trace.
absl::Status WriteFile(const std::string& path, const std::string& content) {
  std::error_code ignored;
  if (std::filesystem::equivalent(path, absl::GetFlag(FLAGS_trace), ignored)) {
    return InvalidArgument("%s is the trace, and will not be overwritten",
                           path);
  }
  if (!(std::ofstream(path) << content << std::flush)) {
    return SystemError("cannot write " + path);
  }
  return absl::OkStatus();
}

// Returns the value of --limit_bytes, or nullopt if it was not given.
absl::StatusOr<std::optional<size_t>> ParseLimitFlag() {
  const std::string text = absl::GetFlag(FLAGS_limit_bytes);
  size_t bytes = 0;
  if (text.empty()) return std::nullopt;
  if (absl::SimpleAtoi(text, &bytes)) return bytes;
  return InvalidArgument(
      "--limit_bytes must be a whole number of bytes, not \"%s\"", text);
}

absl::Status Main(const CommandLine& /*line*/) {
  const std::string path = absl::GetFlag(FLAGS_trace);
  if (path.empty()) {
    return InvalidArgument("name a file with --trace; see --help");
  }
  TANDEM_ASSIGN_OR_RETURN(const std::optional<size_t> limit, ParseLimitFlag());
  TANDEM_ASSIGN_OR_RETURN(std::string content, ReadFile(path));
  const absl::StatusOr<ParsedTrace> trace = ParseTrace(std::move(content));
  TANDEM_RETURN_IF_ERROR(Annotate(trace.status(), path));
  TANDEM_ASSIGN_OR_RETURN(const ReplayResult result,
                          Replay(*trace, limit, absl::GetFlag(FLAGS_segments)));

  // Plot before reporting a lack of memory, since the plot shows what led to
  // it.
  if (const std::string plot = absl::GetFlag(FLAGS_plot); !plot.empty()) {
    TANDEM_RETURN_IF_ERROR(WriteFile(
        plot, PlotAsSvg(std::filesystem::path(path).filename().string(),
                        result.usage)));
  }
  TANDEM_RETURN_IF_ERROR(Annotate(result.out_of_memory, path));

  const allocator::Stats& stats = result.stats;
  absl::PrintF(
      "allocations          %d\nstreams              %d\npeak live bytes      "
      "%d\n"
      "peak reserved bytes  %d\nefficiency           %.1f%%\nbacking calls     "
      "   %d\n",
      trace->blocks, trace->streams, stats.peak_live_bytes,
      stats.peak_reserved_bytes, 100 * result.efficiency(),
      stats.backing_calls);
  const std::string report = absl::GetFlag(FLAGS_report);
  if (report.empty()) return absl::OkStatus();
  return WriteFile(
      report,
      absl::StrFormat(
          R"({"peak_live_bytes": %d, "peak_reserved_bytes": %d, "backing_calls": %d})"
          "\n",
          stats.peak_live_bytes, stats.peak_reserved_bytes,
          stats.backing_calls));
}

}  // namespace
}  // namespace tandem::replay

int main(int argc, char** argv) {
  return tandem::RunProgram(argc, argv,
                            {.usage = "Replays a trace on the caching "
                                      "allocator, without touching memory."},
                            tandem::replay::Main);
}
