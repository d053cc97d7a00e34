// Tests the replay tool: parsing traces, replaying them, the plot, and the
// program as a whole.

#include "tandem/tools/replay/replay.h"

#include <fstream>
#include <iterator>
#include <string>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/command.h"
#include "tandem/tools/replay/plot.h"

namespace tandem::replay {
namespace {

using absl::StatusCode;
using test::FailsWith;
using ::testing::_;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;

std::string ReadFile(const std::string& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Encodes `ascii` as little-endian UTF-16, with a byte-order mark.
std::string AsUtf16(const std::string& ascii) {
  std::string bytes = "\xFF\xFE";
  for (const char letter : ascii) bytes += {letter, '\0'};
  return bytes;
}

// Each input holds the same three steps, as a different program might save
// them.
TEST(TraceReaderTest, ReadsCsvAsPeopleSaveIt) {
  for (const std::string& csv :
       {std::string(
            "op,id,bytes,stream\nalloc,7,4096,0\nalloc,8,10,3\nfree,7,0,0"),
        std::string("\xEF\xBB\xBFOp,ID,Bytes,Stream\r\n\r\nALLOC,7,4.0960E+03,"
                    "0\r\nAlloc,8,10,3\r\n,,,\r\nFree,7,,\r\n"),
        std::string("sep=;\rMy trace\rstream; bytes "
                    ";note;op;id\r0;4096,00;\"a;\"\"b\r\";alloc;7\r3;10;;alloc;"
                    "8\r0;0;;free;7;\r"),
        AsUtf16("op\tid\tbytes\tstream\r\nalloc\ta\t4096."
                "0\tmain\r\n\"alloc\"\tb\t\"10\"\tcopy\r\nfree\ta\r\n")}) {
    ASSERT_OK_AND_ASSIGN(const ParsedTrace trace, ParseTrace(csv));
    EXPECT_THAT(trace, FieldsAre(ElementsAre(FieldsAre(_, false, 0, 4096, 0),
                                             FieldsAre(_, false, 1, 10, 1),
                                             FieldsAre(_, true, 0, _, _)),
                                 2, 2))
        << csv;
  }
}

TEST(TraceReaderTest, NamesTheLineOfARealFault) {
  // The given rows start on line 4, after an allocation of id 1 on line 3.
  const auto parse = [](const std::string& rows) {
    return ParseTrace("op,id,bytes\n\nalloc,1,8\n" + rows);
  };
  const auto invalid = [](const char* pattern) {
    return FailsWith(StatusCode::kInvalidArgument, pattern);
  };
  EXPECT_OK(parse("free,1,0\nalloc,1,8\n"));
  EXPECT_THAT(parse("free,1,0\nfree,1,0\n"),
              invalid("^line 5: double free: id \"1\" .* line 4"));
  EXPECT_THAT(parse("free,2,0\n"), invalid("^line 4: .*never allocated"));
  EXPECT_THAT(parse("alloc,1,8\n"),
              invalid("^line 4: .*still live from line 3"));
  EXPECT_THAT(parse("realloc,1,8\n"),
              invalid("^line 4: the op is \"realloc\""));
  EXPECT_THAT(parse("alloc,2,4,096\n"), invalid("^line 4: it has 4 fields"));
  EXPECT_THAT(parse("alloc,\"2,8\n"), invalid("^line 4: a quotation mark"));
  for (const char* size : {"", "-1", "1.5", "4.000", "\"4,096\"", "1.31E+08",
                           "18446744073709551616"}) {
    EXPECT_THAT(parse(std::string("alloc,2,") + size),
                invalid("^line 4: the size"))
        << size;
  }
  EXPECT_THAT(ParseTrace("alloc,1,8\nop,id,bytes\n"), invalid("no header"));
  EXPECT_THAT(ParseTrace("\x80\x04}."), invalid("snapshot_to_csv.py"));
  EXPECT_THAT(ParseTrace("op,id,bytes,BYTES\n"),
              invalid("^line 1: two columns"));
}

TEST(ReplayTest, RecordedTraceReplaysToTheSameFigures) {
  const Device device = Device::HostStreams();
  ASSERT_OK_AND_ASSIGN(const auto allocator,
                       allocator::CachingAllocator::Create(device));
  allocator.StartTrace();
  std::vector<Storage> blocks(3);
  for (size_t i = 0; i < 20; ++i) {
    blocks[i % 3] =
        allocator.Allocate(i * 300'000, device.NewStream().value()).value();
  }
  ASSERT_OK_AND_ASSIGN(const ParsedTrace trace,
                       ParseTrace(allocator.StopTrace().ToCsv()));
  ASSERT_OK_AND_ASSIGN(const ReplayResult result, Replay(trace, std::nullopt));
  EXPECT_EQ(trace.streams, 20);
  EXPECT_EQ(result.stats.peak_live_bytes, allocator.stats().peak_live_bytes);
  EXPECT_EQ(result.stats.peak_reserved_bytes,
            allocator.stats().peak_reserved_bytes);
}

// The floors are the figures in docs/reference/performance.md, rounded down.
TEST(ReplayTest, SampleTracesAreEfficientAndFitATightLimit) {
  for (const auto& [name, floor] : {std::pair("train-varlen", 0.979),
                                    {"train-recompute", 0.969},
                                    {"decode", 0.983}}) {
    SCOPED_TRACE(name);
    ASSERT_OK_AND_ASSIGN(const ParsedTrace trace,
                         ParseTrace(ReadFile(absl::StrFormat(
                             "tools/replay/traces/%s.csv", name))));
    ASSERT_OK_AND_ASSIGN(const ReplayResult unlimited,
                         Replay(trace, std::nullopt));
    EXPECT_GE(unlimited.efficiency(), floor);
    EXPECT_LE(unlimited.stats.backing_calls * 100, trace.blocks);
    const size_t limit = unlimited.stats.peak_live_bytes * 102 / 100;
    ASSERT_OK_AND_ASSIGN(const ReplayResult limited, Replay(trace, limit));
    EXPECT_OK(limited.out_of_memory);
    EXPECT_LE(limited.stats.peak_reserved_bytes, limit);
  }
}

// Block b takes the start of the 64 MiB that a has freed. With pages, c reuses
// the rest and needs 2 MiB more. With segments, c needs a whole new segment.
TEST(ReplayTest, SegmentsStrandWhatPagesReturn) {
  ASSERT_OK_AND_ASSIGN(const ParsedTrace trace,
                       ParseTrace("op,id,bytes\nalloc,a,67108864\nfree,a,0\n"
                                  "alloc,b,2097152\nalloc,c,67108864\n"));
  EXPECT_EQ(Replay(trace, std::nullopt)->stats.peak_reserved_bytes, 66 << 20);
  EXPECT_EQ(
      Replay(trace, std::nullopt, /*segments=*/true)->stats.peak_reserved_bytes,
      128 << 20);
}

// Returns the row that allocates `mib` MiB as block `id`.
std::string AllocRow(char id, size_t mib) {
  return absl::StrFormat("alloc,%c,%d\n", id, mib << 20);
}

// Block b keeps the hole that a leaves from growing, so c cannot use it. Block
// d then fits that hole exactly, but must take the memory that c has freed.
TEST(ReplayTest, LargeHoleIsReturnedAtANewPeakAndThenAvoided) {
  ASSERT_OK_AND_ASSIGN(
      const ParsedTrace trace,
      ParseTrace("op,id,bytes\n" + AllocRow('a', 100) + AllocRow('b', 2) +
                 "free,a\n" + AllocRow('c', 200) + "free,c\n" +
                 AllocRow('d', 100)));
  ASSERT_OK_AND_ASSIGN(const ReplayResult result, Replay(trace, std::nullopt));
  EXPECT_EQ(result.stats.peak_reserved_bytes, 202 << 20);
  EXPECT_EQ(result.stats.backing_calls, 4);  // Three commits and one release.
}

// Every step leaves a large hole just before its peak.
TEST(ReplayTest, RepeatedStepsStopCallingTheBacking) {
  const auto calls_after = [](int steps) {
    std::string csv = "op,id,bytes\n";
    for (int step = 0; step < steps; ++step) {
      csv += AllocRow('a', 100) + AllocRow('b', 2) + "free,a\n" +
             AllocRow('c', 200) + "free,b\nfree,c\n";
    }
    return Replay(ParseTrace(csv).value(), std::nullopt)->stats.backing_calls;
  };
  EXPECT_EQ(calls_after(200), calls_after(20));
}

TEST(PlotTest, TitleStaysTextAndPeaksSurvive) {
  std::vector<MemoryUsage> usage(5000, {0, 1024});
  usage[2501].live = 512;
  const std::string svg = PlotAsSvg("<a>&\x01\xFF", usage);
  EXPECT_THAT(svg, HasSubstr(">&lt;a&gt;&amp; \uFFFD<"));
  // The single peak is drawn at half the height, half way along.
  EXPECT_THAT(svg, HasSubstr("V220.0H481.0"));
  EXPECT_THAT(PlotAsSvg("", {}), ::testing::EndsWith("</svg>\n"));
}

TEST(ProgramTest, ReportsPlotsAndNamesAShortage) {
  const std::string stem = ::testing::TempDir() + "replay";
  const std::string csv =
      "op,id,bytes,stream\nalloc,0,100,0\nalloc,1,3000000,1\n";
  std::ofstream(stem + ".csv") << csv;
  const auto run = [&](const std::string& flag) {
    return test::Command(
               {"tools/replay/replay", "--trace=" + stem + ".csv", flag})
        .Finish();
  };
  EXPECT_THAT(run("--report=" + stem + ".json"),
              FieldsAre(0, HasSubstr("71.5%")));
  EXPECT_EQ(ReadFile(stem + ".json"),
            "{\"peak_live_bytes\": 3000100, \"peak_reserved_bytes\": 4194304, "
            "\"backing_calls\": 2}\n");
  EXPECT_EQ(run("--plot=" + stem + ".svg").code, 0);
  EXPECT_THAT(ReadFile(stem + ".svg"), HasSubstr(">replay.csv<"));
  EXPECT_THAT(run("--limit_bytes=3000000"),
              FieldsAre(1, HasSubstr("replay.csv: line 3: out of memory")));
  EXPECT_THAT(run("--plot=" + stem + ".csv"),
              FieldsAre(1, HasSubstr("will not be overwritten")));
  EXPECT_THAT(run("--trace=/"),
              FieldsAre(1, HasSubstr("cannot read /: Is a directory")));
  EXPECT_EQ(ReadFile(stem + ".csv"), csv);
}

}  // namespace
}  // namespace tandem::replay
