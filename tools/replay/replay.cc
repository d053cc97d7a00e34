#include "tandem/tools/replay/replay.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/core/status.h"

namespace tandem::replay {
namespace {

constexpr size_t kMaxBytes = size_t{32} << 40;
constexpr size_t kCapacity = 2 * kMaxBytes;  // As the default backing has.

// The allocator never touches its blocks, so their addresses need not be
// mapped.
class ImaginaryBacking final : public PagedBacking {
 public:
  Layout layout() const override {
    // As on the host and on GPUs.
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

class ImaginarySegments final : public SegmentBacking {
 public:
  absl::StatusOr<std::byte*> Allocate(size_t bytes) override {
    if (bytes > UINTPTR_MAX / 2 - next_) {
      return absl::ResourceExhaustedError("the replay ran out of addresses");
    }
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<std::byte*>(std::exchange(next_, next_ + bytes));
  }
  void Free(std::byte* /*data*/, size_t /*bytes*/) override {}

 private:
  uintptr_t next_ = kUnit;
};

std::shared_ptr<Backing> NewBacking(bool segments) {
  if (segments) return std::make_shared<ImaginarySegments>();
  return std::make_shared<ImaginaryBacking>();
}

}  // namespace

absl::StatusOr<Outcome> Replay(const Script& script,
                               std::optional<size_t> limit_bytes,
                               bool segments) {
  // A host stream that is given no work starts no thread.
  const Device device = Device::HostStreams();
  std::vector<Stream> streams(script.streams);
  for (Stream& stream : streams) {
    TANDEM_ASSIGN_OR_RETURN(stream, device.NewStream());
  }
  TANDEM_ASSIGN_OR_RETURN(
      const auto allocator,
      allocator::CachingAllocator::Create(
          device,
          {.limit_bytes = std::min(limit_bytes.value_or(kMaxBytes), kMaxBytes),
           .backing = NewBacking(segments)}));

  Outcome outcome;
  std::vector<Storage> blocks(script.blocks);
  for (const Step& step : script.steps) {
    absl::StatusOr<Storage> block =
        step.is_free ? Storage()
                     : allocator.Allocate(step.bytes, streams[step.stream]);
    if (!block.ok()) {
      outcome.shortage =
          Annotate(block.status(), absl::StrFormat("line %d", step.line));
      break;
    }
    blocks[step.block] = *std::move(block);
    const allocator::Stats stats = allocator.stats();
    outcome.levels.push_back({stats.live_bytes, stats.reserved_bytes});
  }
  outcome.stats = allocator.stats();
  return outcome;
}

}  // namespace tandem::replay
