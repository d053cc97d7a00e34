// Device conformance cases for sharing blocks between processes. An exporter
// makes an Offer of a block, and others import the block by the offer's handle.
// The block must return to its allocator exactly when the offer and all imports
// have ended, even if a process is killed.

#include <fcntl.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "tandem/core/os/fd.h"
#include "tandem/tests/devices/conformance/suite.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using allocator::CachingAllocator;
using allocator::Import;
using allocator::Offer;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

// The size of the shared blocks: more than one page of a GPU (2 MiB), and not a
// multiple of any device's page size.
constexpr size_t kBytes = 2 * kMiB + 5000;

size_t CountOpenDescriptors() {
  const std::filesystem::directory_iterator entries("/proc/self/fd");
  return std::distance(begin(entries), end(entries));
}

// Provides an allocator of shareable memory in the test's own process.
class SharingTest : public DeviceTest {
 protected:
  // Exports a new block filled with `value`. Only the offer keeps it alive.
  Offer OfferFilledWith(uint8_t value) const {
    const Storage block = allocator_.Allocate(kBytes, stream_).value();
    Fill(block, value, stream_);
    return allocator_.Export(block).Wait().value();
  }

  // Returns whether every block has returned to the allocator.
  bool IsReclaimed() const { return allocator_.stats().live_bytes == 0; }

  const CachingAllocator allocator_ =
      NewAllocator({.memory = MemoryKind::kShareable});
};

// Imports the block of `handle`, and opens the latch "imported N". Once the
// test opens "read N", returns what the block holds, as ValuesIn gives it.
absl::StatusOr<std::vector<int>> ImportAndRead(const Rank& rank,
                                               const std::string& handle) {
  const Stream stream = OpenTestDevice().default_stream();
  TANDEM_ASSIGN_OR_RETURN(const Storage block, Import(handle, stream));
  rank.Open(absl::StrFormat("imported %d", rank.index()));
  TANDEM_RETURN_IF_ERROR(rank.Await(absl::StrFormat("read %d", rank.index())));
  return ValuesIn(block, stream);
}

// Fills three neighbouring blocks with 1, 2 and 3, and exports the middle one.
// Puts its handle in the store under "handle", and idles until it is killed.
absl::Status ExportAndIdle(const Rank& rank) {
  const Device device = OpenTestDevice();
  TANDEM_ASSIGN_OR_RETURN(
      const auto allocator,
      CachingAllocator::Create(device, {.memory = MemoryKind::kShareable}));
  TANDEM_RETURN_IF_ERROR(allocator.Allocate(16 * kMiB).status());
  std::array<Storage, 3> blocks;
  for (int i = 0; i < 3; ++i) {
    TANDEM_ASSIGN_OR_RETURN(blocks[i], allocator.Allocate(kBytes));
    Fill(blocks[i], i + 1, device.default_stream());
  }
  TANDEM_ASSIGN_OR_RETURN(const Offer offer,
                          allocator.Export(blocks[1]).Wait());
  TANDEM_RETURN_IF_ERROR(rank.store()->Set("handle", offer.handle()));
  return rank.Await("never");
}

TEST_F(SharingTest, BlockThatIsNeverImportedComesBackWithItsOffer) {
  ASSERT_OK(allocator_.Allocate(kBytes, stream_));
  const size_t descriptors = CountOpenDescriptors();
  std::optional<Offer> offer = OfferFilledWith(1);
  const std::string handle = offer->handle();
  EXPECT_FALSE(IsReclaimed());
  offer.reset();
  EXPECT_TRUE(Eventually([&] { return IsReclaimed(); }));
  EXPECT_THAT(Import(handle, stream_),
              FailsWith(StatusCode::kNotFound, "offer has ended"));
  EXPECT_TRUE(
      Eventually([&] { return CountOpenDescriptors() <= descriptors; }));
}

TEST_F(SharingTest, BlockComesBackWhenItsLastImporterReleasesItOrDies) {
  for (const auto& [importers, kill] :
       {std::pair(1, false), {1, true}, {2, false}, {2, true}}) {
    std::optional<Offer> offer = OfferFilledWith(4);
    Ranks ranks(importers, ImportAndRead, offer->handle());
    for (int rank = 0; rank < importers; ++rank) {
      ASSERT_OK(ranks.Await(absl::StrFormat("imported %d", rank)));
    }
    offer.reset();
    for (int rank = 0; rank < importers; ++rank) {
      // If the shared block had been reclaimed too early, this would overwrite
      // it.
      ASSERT_OK(Fill(allocator_.Allocate(kBytes, stream_).value(), 5, stream_)
                    .Wait());
      EXPECT_EQ(allocator_.stats().live_bytes, kBytes);
      if (kill && rank == 0) {
        ranks.Kill(rank);
      } else {
        ranks.Open(absl::StrFormat("read %d", rank));
        EXPECT_THAT(ranks.outcome(rank), IsOkAndHolds(ElementsAre(4)));
      }
    }
    EXPECT_TRUE(Eventually([&] { return IsReclaimed(); }));
  }
}

TEST_F(SharingTest, ImportOutlivesAKilledExporterAndThenLeavesNothing) {
  Ranks ranks(1, ExportAndIdle);
  ASSERT_OK_AND_ASSIGN(const std::string handle, ranks.store()->Get("handle"));
  std::optional<Storage> block = Import(handle, stream_).value();
  const void* const data = block->data();
  ranks.Kill(0);
  EXPECT_THAT(ValuesIn(*block, stream_), ElementsAre(2));
  EXPECT_THAT(Import(handle, stream_),
              FailsWith(StatusCode::kNotFound, "exporter has"));
  const size_t descriptors = CountOpenDescriptors();
  block.reset();
  EXPECT_TRUE(Eventually([&] {
    return MappedBytesAt(data) == 0 && CountOpenDescriptors() < descriptors;
  }));
}

TEST_F(SharingTest, StoppedExporterIsNamedAtTheDeadline) {
  Ranks ranks(1, ExportAndIdle);
  ASSERT_OK_AND_ASSIGN(const std::string handle, ranks.store()->Get("handle"));
  ranks.Stop(0);
  EXPECT_THAT(Import(handle, stream_, kMoment),
              FailsWith(StatusCode::kDeadlineExceeded, "the exporter"));
  ranks.Resume(0);
  EXPECT_OK(Import(handle, stream_));
}

// Shares a block between processes that may not ptrace each other, as in many
// containers. Rank 0 exports it. Rank 1 returns whether it could open the
// exporter's memory in /proc, how many bytes it mapped, and the block's values.
absl::StatusOr<std::tuple<bool, size_t, std::vector<int>>> ShareWithNoRights(
    const Rank& rank) {
  if (rank.index() == 0) {
    prctl(PR_SET_DUMPABLE, 0);
    TANDEM_RETURN_IF_ERROR(rank.store()->Set("pid", std::to_string(getpid())));
    return ExportAndIdle(rank);
  }
  // Drop all capabilities, since root could trace the exporter regardless.
  __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> none = {};
  if (syscall(SYS_capset, &header, none.data()) != 0) {
    return SystemError("capset");
  }
  TANDEM_ASSIGN_OR_RETURN(const std::string pid, rank.store()->Get("pid"));
  const Fd memory(open(("/proc/" + pid + "/mem").c_str(), O_RDONLY));
  TANDEM_ASSIGN_OR_RETURN(const std::string handle,
                          rank.store()->Get("handle"));
  const Stream stream = OpenTestDevice().default_stream();
  TANDEM_ASSIGN_OR_RETURN(const Storage block, Import(handle, stream));
  return std::tuple(memory.is_open(), MappedBytesAt(block.data()),
                    ValuesIn(block, stream));
}

TEST_F(SharingTest, NeedsNoRightToTraceAndMapsOnlyTheBlocksPages) {
  const size_t page = device_.has_host_memory() ? getpagesize() : 2 * kMiB;
  Ranks ranks(2, ShareWithNoRights);
  EXPECT_THAT(ranks.outcome(1),
              IsOkAndHolds(FieldsAre(false, (kBytes + page - 1) / page * page,
                                     ElementsAre(2))));
}

TEST_F(SharingTest, ImportedBlockIsHeldUntilARecordedStreamPasses) {
  std::optional<Storage> imported =
      Import(OfferFilledWith(1).handle(), stream_).value();
  Stall stall(other_);
  BytesOf(*imported).Slice(0, 10, 20)->RecordStream(other_);
  const Future<> written = Fill(*imported, 2, other_);
  imported.reset();
  EXPECT_FALSE(written.WaitFor(kMoment));
  EXPECT_FALSE(IsReclaimed());
  stall.End();
  EXPECT_OK(written.Wait());
  EXPECT_TRUE(Eventually([&] { return IsReclaimed(); }));
}

// The exported block reuses memory on which its previous owner still has a
// write pending. An importer knows nothing of that, so the offer must wait.
TEST_F(SharingTest, OfferWaitsForTheBlocksLastOwner) {
  WarmUp(allocator_, {kBytes}, other_);
  Stall stall(other_);
  Fill(allocator_.Allocate(kBytes, other_).value(), 1, other_);
  const Storage block = allocator_.Allocate(kBytes, stream_).value();
  const Future<Offer> offer = allocator_.Export(block);
  EXPECT_FALSE(offer.WaitFor(kMoment));
  stall.End();
  ASSERT_OK_AND_ASSIGN(const Storage imported,
                       Import(offer.Wait()->handle(), other_));
  ASSERT_OK(Fill(imported, 2, other_).Wait());
  EXPECT_THAT(ValuesIn(block, stream_), ElementsAre(2));
}

TEST_F(SharingTest, DamagedHandleIsRefusedAndTheOfferStands) {
  const Offer offer = OfferFilledWith(1);
  const std::string& handle = offer.handle();
  for (const std::string& text :
       {std::string(), handle + "\n", handle.substr(1), std::string(5000, 0)}) {
    EXPECT_THAT(Import(text, stream_),
                FailsWith(StatusCode::kInvalidArgument, "not the handle"));
  }
  for (size_t i = 0; i < handle.size(); ++i) {
    std::string damaged = handle;
    damaged[i] = handle[i] == '0' ? '1' : '0';
    EXPECT_THAT(
        Import(damaged, stream_).status().code(),
        ::testing::AnyOf(StatusCode::kInvalidArgument, StatusCode::kNotFound));
  }
  EXPECT_THAT(ValuesIn(Import(handle, stream_).value(), stream_),
              ElementsAre(1));
}

TEST_F(SharingTest, OnlyShareableBlocksOfThatAllocatorAreExported) {
  const CachingAllocator ordinary = NewAllocator();
  const Storage block = ordinary.Allocate(64).value();
  EXPECT_THAT(ordinary.Export(block).Wait(),
              FailsWith(StatusCode::kInvalidArgument, "kShareable"));
  const Storage imported = Import(OfferFilledWith(1).handle(), stream_).value();
  const std::array others = {allocator_.Export(block).Wait(),
                             allocator_.Export(imported).Wait(),
                             allocator_.Export(Storage()).Wait()};
  EXPECT_THAT(others,
              Each(FailsWith(StatusCode::kInvalidArgument, "this allocator")));
}

TEST_F(SharingTest, EmptyBlockCanBeShared) {
  const Offer offer =
      allocator_.Export(allocator_.Allocate(0).value()).Wait().value();
  EXPECT_EQ(Import(offer.handle(), stream_).value().size(), 0);
}

}  // namespace
}  // namespace tandem::test
