// Runs the device conformance suite on host streams, where each stream is a
// thread. It adds the cases that only host memory allows: the allocator's
// checking mode (Options::check_streams), an exporter that runs out of
// descriptors, and requests that wait for other threads.

#include <sys/resource.h>

#include <cstdio>
#include <fstream>
#include <optional>
#include <string>

#include "tandem/core/os/fd.h"
#include "tandem/tests/devices/conformance/suite.h"

namespace tandem::test {

Device OpenTestDevice() { return Device::HostStreams(); }

bool IsRealGpu() { return false; }

size_t CountDriverAllocations() { return 0; }

size_t MappedBytesAt(const void* data) {
  const auto address = reinterpret_cast<size_t>(data);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    size_t begin = 0;
    size_t end = 0;
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion)
    if (std::sscanf(line.c_str(), "%zx-%zx", &begin, &end) == 2 &&
        begin <= address && address < end && line.find("memfd:") != line.npos) {
      return end - begin;
    }
  }
  return 0;
}

namespace {

using absl::StatusCode;
using allocator::CachingAllocator;

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
constexpr bool kHasAsan = true;
#else
constexpr bool kHasAsan = false;
#endif

// What a second stream has queued when a block is freed: a write to the block
// with RecordStream, a read or a write without it, or a write to another block.
enum class Use { kRecordedWrite, kMissedRead, kMissedWrite, kOtherBlock };

// Frees a block while another stream is stalled with `use` queued, and then
// lets that stream run. Returns the result of CheckStreams. It runs as a rank
// because under AddressSanitizer a missed use ends the process.
absl::Status UseAfterFreeing(const Rank& /*rank*/, Use use) {
  const Device device = Device::HostStreams();
  TANDEM_ASSIGN_OR_RETURN(const Stream other, device.NewStream());
  TANDEM_ASSIGN_OR_RETURN(
      const auto allocator,
      CachingAllocator::Create(device, {.check_streams = true}));
  TANDEM_ASSIGN_OR_RETURN(const Storage neighbour, allocator.Allocate(100));
  Stall stall(other);
  {
    TANDEM_ASSIGN_OR_RETURN(const Storage block, allocator.Allocate(200'000));
    TANDEM_RETURN_IF_ERROR(Fill(block, 1, device.default_stream()).Wait());
    TANDEM_RETURN_IF_ERROR(device.default_stream().Synchronize());
    char* const target = static_cast<char*>(block.data()) + 131'072;
    if (use == Use::kRecordedWrite) block.RecordStream(other);
    if (use == Use::kMissedRead) {
      other.Copy(neighbour.data(), target, 1);
    } else {
      other.Fill(use == Use::kOtherBlock ? neighbour.data() : target, 2, 1);
    }
  }
  stall.End();
  absl::Status result = allocator.CheckStreams();
  EXPECT_EQ(allocator.Allocate(200'000).status(), result);
  return result;
}

TEST(CheckingModeTest, CatchesAMissedRecordStream) {
  for (const Use use : {Use::kMissedRead, Use::kMissedWrite}) {
    const absl::Status outcome = RunRanks(1, UseAfterFreeing, use)[0];
    if (kHasAsan) {
      EXPECT_THAT(outcome, FailsWith(StatusCode::kInternal, "exited with"));
    } else {
      EXPECT_THAT(outcome,
                  FailsWith(StatusCode::kFailedPrecondition,
                            "RecordStream is missing: block 2 .200000 bytes.*"
                            "offset 131072.*not recorded: 2$"));
    }
  }
}

TEST(CheckingModeTest, PassesARightProgram) {
  EXPECT_OK(RunRanks(1, UseAfterFreeing, Use::kRecordedWrite)[0]);
  EXPECT_OK(RunRanks(1, UseAfterFreeing, Use::kOtherBlock)[0]);
}

TEST(CheckingModeTest, MarksFreeMemoryForAsan) {
  if (!kHasAsan) GTEST_SKIP() << "needs --config=asan";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const CachingAllocator allocator =
      CachingAllocator::Create(Device::Cpu(), {.check_streams = true}).value();
  std::optional<Storage> block = allocator.Allocate(100).value();
  auto* const data = static_cast<volatile char*>(block->data());
  data[99] = 1;
  EXPECT_DEATH(data[100] = 1, "AddressSanitizer");
  block.reset();
  EXPECT_DEATH(data[0] = 1, "use-after-poison");
}

TEST(CheckingModeTest, SaysWhereItDoesNotApply) {
  EXPECT_THAT(CachingAllocator::Create(Device::Cpu())->CheckStreams(),
              FailsWith(StatusCode::kFailedPrecondition, "check_streams"));
  EXPECT_THAT(
      CachingAllocator::Create(Device::Cpu(), {.memory = MemoryKind::kShareable,
                                               .check_streams = true}),
      FailsWith(StatusCode::kInvalidArgument, "default memory"));
}

// Exports a block, uses up all of its descriptors, and puts the handle in the
// store. Once the test opens the latch "refused", it closes them again, opens
// "relieved", and idles until it is killed.
absl::Status ExportWithNoDescriptorLeft(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(
      const auto allocator,
      CachingAllocator::Create(Device::Cpu(),
                               {.memory = MemoryKind::kShareable}));
  TANDEM_ASSIGN_OR_RETURN(const Storage block, allocator.Allocate(64));
  TANDEM_ASSIGN_OR_RETURN(const auto offer, allocator.Export(block).Wait());
  // UBSan needs a descriptor the first time that it checks a virtual call, so
  // the calls below are made once beforehand.
  rank.Open("started");
  TANDEM_RETURN_IF_ERROR(rank.Await("started"));
  const rlimit few = {64, 64};
  setrlimit(RLIMIT_NOFILE, &few);
  std::vector<Fd> descriptors;
  while (descriptors.emplace_back(dup(1)).is_open()) {
  }
  TANDEM_RETURN_IF_ERROR(rank.store()->Set("handle", offer.handle()));
  TANDEM_RETURN_IF_ERROR(rank.Await("refused"));
  descriptors.clear();
  rank.Open("relieved");
  return rank.Await("never");
}

TEST(HostSharingTest, ExporterWithNoDescriptorLeftSaysSoAndRecovers) {
  Ranks ranks(1, ExportWithNoDescriptorLeft);
  ASSERT_OK_AND_ASSIGN(const std::string handle,
                       ranks.store()->Get("handle", kPatience));
  EXPECT_THAT(allocator::Import(handle),
              FailsWith(StatusCode::kResourceExhausted,
                        "the exporter: accept: Too many open files"));
  ranks.Open("refused");
  ASSERT_OK(ranks.Await("relieved"));
  EXPECT_OK(allocator::Import(handle));
}

// The limit holds only two blocks, and two threads keep freeing blocks that
// their streams still use. A request must wait for those, and never fail.
TEST_F(DeviceTest, RequestWaitsForBlocksThatOtherThreadsFreeMeanwhile) {
  const auto allocator = allocator::CachingAllocator::Create(
                             Device::Cpu(), {.limit_bytes = 8 * kMiB})
                             .value();
  const auto churn = [&](const Stream& stream) {
    for (int i = 0; i < 500; ++i) {
      ASSERT_OK_AND_ASSIGN(const Storage block, allocator.Allocate(4 * kMiB));
      block.RecordStream(stream);
      // This stands for the stream's work on the block.
      stream.Enqueue([] { absl::SleepFor(absl::Microseconds(100)); });
    }
  };
  const std::jthread first(churn, stream_);
  const std::jthread second(churn, other_);
}

// Half of the memory is pending on a stream that stays stalled. The pressure
// callback frees the other half, which a second stream still uses for a moment.
// The request must wait for that block too.
TEST_F(DeviceTest, BlocksThatThePressureCallbackFreesAreWaitedFor) {
  const Stall endless(stream_);
  Stall brief(other_);
  Storage spare;
  std::jthread releaser;
  const auto relieve = [&](size_t /*bytes*/) {
    spare = Storage();
    // End the stall later, so that the block is in use when the callback
    // returns.
    releaser = std::jthread([&] {
      absl::SleepFor(kMoment);
      brief.End();
    });
  };
  const allocator::CachingAllocator allocator =
      allocator::CachingAllocator::Create(Device::Cpu(),
                                          {.limit_bytes = 4 * kMiB,
                                           .reclaim_timeout = absl::Seconds(1),
                                           .on_pressure = relieve})
          .value();
  allocator.Allocate(2 * kMiB)->RecordStream(stream_);
  spare = allocator.Allocate(2 * kMiB).value();
  spare.RecordStream(other_);
  EXPECT_OK(allocator.Allocate(2 * kMiB));
}

}  // namespace
}  // namespace tandem::test
