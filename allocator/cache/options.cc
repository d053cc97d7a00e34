#include "tandem/allocator/options.h"

#include <algorithm>
#include <bit>

#include "tandem/allocator/backing/host_backing.h"
#include "tandem/allocator/streams/stream_checker.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::allocator::internal {
namespace {

absl::Status CheckChoices(const Device& device, const Options& options) {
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
  const bool names_memory = options.memory != MemoryKind::kDefault;
  if (names_memory && options.backing != nullptr) {
    return InvalidArgument("give either a kind of memory or a backing");
  }
  if (options.for_graphs && (device.kind() != DeviceKind::kCuda ||
                             options.memory == MemoryKind::kPinned)) {
    return InvalidArgument("for_graphs needs the memory of a GPU");
  }
  if (options.check_streams &&
      (!device.has_host_memory() || names_memory || options.backing)) {
    return InvalidArgument(
        "check_streams needs the default memory of the CPU or of host streams");
  }
  return absl::OkStatus();
}

absl::Status CheckLayout(const PagedBacking::Layout& layout, size_t alignment) {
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

// Spare addresses let a request succeed when live blocks are scattered: it goes
// to the end, and pages come back from the middle. A process has addresses for
// only so many allocators, so fewer go to one that should never come near its
// limit, which is all of the host's memory.
size_t AddressesFor(size_t usable_bytes, bool may_fill_up) {
  constexpr size_t kMinAddresses = size_t{1} << 30;
  const size_t wanted = usable_bytes * (may_fill_up ? 16 : 2);
  return std::min(std::max(wanted, kMinAddresses), AddressBudget());
}

}  // namespace

absl::StatusOr<Options> CompleteOptions(const Device& device, Options options) {
  TANDEM_RETURN_IF_ERROR(CheckChoices(device, options));
  auto& memory = MemoryOf(device);
  const size_t total_bytes = options.memory == MemoryKind::kPinned
                                 ? PhysicalMemoryBytes()
                                 : memory.total_bytes();
  // The cap keeps sizes from overflowing when they are rounded up.
  options.limit_bytes =
      std::min(options.limit_bytes.value_or(total_bytes), size_t{1} << 62);
  options.alignment = options.alignment.value_or(memory.alignment());

  const size_t addresses = AddressesFor(
      std::min(*options.limit_bytes, total_bytes),
      *options.limit_bytes < total_bytes || !device.has_host_memory());
  if (options.check_streams) {
    TANDEM_ASSIGN_OR_RETURN(options.backing, NewCheckedBacking(addresses));
    options.alignment = std::max(*options.alignment, PageSize());
  } else if (options.backing == nullptr) {
    TANDEM_ASSIGN_OR_RETURN(options.backing,
                            memory.NewBacking(options.memory, addresses));
  }
  const size_t share_unit = options.backing->share_unit();
  if (share_unit != 0 && !std::has_single_bit(share_unit)) {
    return InvalidArgument("the backing's share unit, %d, is no power of two",
                           share_unit);
  }
  options.alignment = std::max(*options.alignment, share_unit);
  if (const auto* paged = dynamic_cast<PagedBacking*>(options.backing.get())) {
    TANDEM_RETURN_IF_ERROR(CheckLayout(paged->layout(), *options.alignment));
  }
  if (!options.backing->Claim()) {
    return InvalidArgument("the backing has been given to another allocator");
  }
  return options;
}

}  // namespace tandem::allocator::internal
