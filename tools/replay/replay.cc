#include "tandem/tools/replay/replay.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/core/status.h"

namespace tandem::replay {
namespace {

// The most memory that a replay can model: 32 TiB.
constexpr size_t kMaxBytes = size_t{32} << 40;
// The fake paged backing's address space: twice the memory, as the default
// backing has when there is no limit.
constexpr size_t kCapacity = 2 * kMaxBytes;

// A paged backing whose addresses are not mapped. That is safe because neither
// the allocator nor the replay touches the blocks.
class FakePagedBacking final : public PagedBacking {
 public:
  Layout layout() const override {
    // The page size of the real backings, on the host and on GPUs.
    constexpr size_t kPageSize = size_t{2} << 20;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {reinterpret_cast<std::byte*>(uintptr_t{kPageSize}), kCapacity,
            kPageSize};
  }
  absl::Status Commit(size_t /*offset*/, size_t /*bytes*/) override {
    return absl::OkStatus();
  }
  void Release(size_t /*offset*/, size_t /*bytes*/) override {}
};

// A segment backing whose addresses are not mapped, and are never reused.
class FakeSegmentBacking final : public SegmentBacking {
 public:
  absl::StatusOr<std::byte*> Allocate(size_t bytes) override {
    if (bytes > UINTPTR_MAX / 2 - next_address_) {
      return absl::ResourceExhaustedError("the replay ran out of addresses");
    }
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<std::byte*>(
        std::exchange(next_address_, next_address_ + bytes));
  }
  void Free(std::byte* /*data*/, size_t /*bytes*/) override {}

 private:
  uintptr_t next_address_ = kUnit;
};

std::shared_ptr<Backing> NewBacking(bool segments) {
  if (segments) return std::make_shared<FakeSegmentBacking>();
  return std::make_shared<FakePagedBacking>();
}

}  // namespace

absl::StatusOr<ReplayResult> Replay(const ParsedTrace& trace,
                                    std::optional<size_t> limit_bytes,
                                    bool segments) {
  // Any number of streams is cheap: a host stream that is given no work starts
  // no thread.
  const Device device = Device::HostStreams();
  std::vector<Stream> streams(trace.streams);
  for (Stream& stream : streams) {
    TANDEM_ASSIGN_OR_RETURN(stream, device.NewStream());
  }
  TANDEM_ASSIGN_OR_RETURN(
      const auto allocator,
      allocator::CachingAllocator::Create(
          device,
          {.limit_bytes = std::min(limit_bytes.value_or(kMaxBytes), kMaxBytes),
           .backing = NewBacking(segments)}));

  ReplayResult result;
  std::vector<Storage> blocks(trace.blocks);
  for (const Step& step : trace.steps) {
    // A free replaces the block's only handle with an empty one.
    absl::StatusOr<Storage> block =
        step.is_free ? Storage()
                     : allocator.Allocate(step.bytes, streams[step.stream]);
    if (!block.ok()) {
      result.out_of_memory =
          Annotate(block.status(), absl::StrFormat("line %d", step.line));
      break;
    }
    blocks[step.block] = *std::move(block);
    const allocator::Stats stats = allocator.stats();
    result.usage.push_back({stats.live_bytes, stats.reserved_bytes});
  }
  result.stats = allocator.stats();
  return result;
}

}  // namespace tandem::replay
