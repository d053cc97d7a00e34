// Implements CompleteOptions of allocator/options.h: validates an allocator's
// options, and chooses its defaults and its backing.

#include "tandem/allocator/options.h"

#include <algorithm>
#include <bit>

#include "tandem/allocator/backing/host_backing.h"
#include "tandem/allocator/backing/on_demand_backing.h"
#include "tandem/allocator/streams/stream_checker.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::allocator::internal {
namespace {

// Fails if an option is out of range, or conflicts with another option or with
// `device`.
absl::Status ValidateOptions(const Device& device, const Options& options) {
  if (const size_t alignment = options.alignment.value_or(64);
      !std::has_single_bit(alignment) || alignment < 64 || alignment > 4096) {
    return InvalidArgument(
        "alignment must be a power of two from 64 to 4096, not %d", alignment);
  }
  if (options.memory < MemoryKind::kDefault ||
      options.memory > MemoryKind::kPinned) {
    return InvalidArgument("%d is not a MemoryKind",
                           static_cast<int>(options.memory));
  }
  const bool has_memory_kind = options.memory != MemoryKind::kDefault;
  if (has_memory_kind && options.backing != nullptr) {
    return InvalidArgument("give either a kind of memory or a backing");
  }
  if (options.for_graphs && (device.kind() != DeviceKind::kCuda ||
                             options.memory == MemoryKind::kPinned)) {
    return InvalidArgument("for_graphs needs the memory of a GPU");
  }
  if (options.check_streams &&
      (!device.has_host_memory() || has_memory_kind || options.backing)) {
    return InvalidArgument(
        "check_streams needs the default memory of the CPU or of host streams");
  }
  const Device own_device =
      options.memory == MemoryKind::kPinned ? Device::Cpu() : device;
  if (options.allocator_for_results &&
      options.allocator_for_results->device() != own_device) {
    return InvalidArgument(
        "allocator_for_results is of another device (%s) than this one (%s)",
        options.allocator_for_results->device().name(), own_device.name());
  }
  return absl::OkStatus();
}

// Fails unless the allocator can use a paged backing with this `layout`, which
// may come from the user's own class.
absl::Status ValidateLayout(const PagedBacking::Layout& layout,
                            size_t alignment) {
  if (!std::has_single_bit(layout.page_size) ||
      layout.capacity % layout.page_size != 0) {
    return InvalidArgument(
        "the backing's page size, %d, must be a power of two that divides its "
        "capacity, %d",
        layout.page_size, layout.capacity);
  }
  const auto base = reinterpret_cast<uintptr_t>(layout.base);
  if (base == 0 || base % alignment != 0 ||
      layout.capacity > UINTPTR_MAX / 2 - std::min(base, UINTPTR_MAX / 2)) {
    return InvalidArgument(
        "the backing's %d bytes at %#x must lie between 1 and 2^63, and start "
        "at a multiple of %d",
        layout.capacity, base, alignment);
  }
  return absl::OkStatus();
}

// Returns how large a range of addresses to ask for, for an allocator that may
// use `limit_bytes` of the `total_bytes` of memory that `device` has.
//
// Spare addresses let a request succeed when live blocks are scattered: it goes
// to the end of the range, and unused pages are released from the middle. But a
// process has address space for only so many allocators. So an allocator gets
// 16 times its limit, except that:
// - On a GPU it gets at most 4 times the GPU's memory. That is twice what the
//   traces in tools/replay/traces need at their tightest limits.
// - With all of the host's memory as its limit, which it should never come
//   near, it gets twice that.
size_t AddressBytesFor(const Device& device, size_t limit_bytes,
                       size_t total_bytes) {
  constexpr size_t kMinAddresses = size_t{1} << 30;
  size_t bytes = 16 * std::min(limit_bytes, total_bytes);
  if (!device.has_host_memory()) {
    bytes = std::min(bytes, 4 * total_bytes);
  } else if (limit_bytes >= total_bytes) {
    bytes = 2 * total_bytes;
  }
  return std::max(bytes, kMinAddresses);
}

}  // namespace

absl::StatusOr<Options> CompleteOptions(const Device& device, Options options) {
  TANDEM_RETURN_IF_ERROR(ValidateOptions(device, options));
  auto& memory = MemoryOf(device);
  const size_t total_bytes = options.memory == MemoryKind::kPinned
                                 ? UsableMemoryBytes()
                                 : memory.total_bytes();
  // The cap keeps sizes from overflowing when they are rounded up.
  options.limit_bytes =
      std::min(options.limit_bytes.value_or(total_bytes), size_t{1} << 62);
  options.alignment = options.alignment.value_or(memory.alignment());

  // A GPU's driver and the stream checker reserve their whole range at once.
  const bool reserves_range =
      !device.has_host_memory() || options.check_streams;
  const size_t address_bytes =
      std::min(AddressBytesFor(device, *options.limit_bytes, total_bytes),
               reserves_range ? AddressBudget() : HostAddressBudget());
  if (options.check_streams) {
    TANDEM_ASSIGN_OR_RETURN(options.backing, NewCheckedBacking(address_bytes));
    // The checker works by pages, so no two blocks may share one.
    options.alignment = std::max(*options.alignment, PageSize());
  } else if (options.backing == nullptr) {
    TANDEM_ASSIGN_OR_RETURN(options.backing,
                            memory.NewBacking(options.memory, address_bytes));
  }
  const size_t share_unit = options.backing->share_unit();
  if (share_unit != 0 && !std::has_single_bit(share_unit)) {
    return InvalidArgument("the backing's share unit, %d, is no power of two",
                           share_unit);
  }
  // An importer maps whole pages, so no two shareable blocks may share one.
  options.alignment = std::max(*options.alignment, share_unit);
  if (const auto* paged = dynamic_cast<PagedBacking*>(options.backing.get())) {
    TANDEM_RETURN_IF_ERROR(ValidateLayout(paged->layout(), *options.alignment));
  }
  if (!options.backing->Claim()) {
    return InvalidArgument("the backing has been given to another allocator");
  }
  return options;
}

}  // namespace tandem::allocator::internal
