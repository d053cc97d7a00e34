#include "tandem/allocator/backing/on_demand_backing.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <fstream>
#include <limits>

#include "tandem/allocator/address/page_table.h"
#include "tandem/allocator/address/ranges.h"
#include "tandem/allocator/address/space.h"
#include "tandem/allocator/backing/host_backing.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::allocator {
namespace {

// Returns the largest run of addresses below the process's stack that has no
// mapping. It is empty if /proc is not mounted.
PageTable::Run LargestGap() {
  std::ifstream maps("/proc/self/maps");
  PageTable::Run largest = {0, 0};
  uintptr_t previous_end = 0;
  uintptr_t begin = 0;
  uintptr_t end = 0;
  char dash = 0;
  // Each line starts with "begin-end". The upper half belongs to the kernel.
  while (maps >> std::hex >> begin >> dash >> end && begin <= UINTPTR_MAX / 2) {
    if (begin > previous_end + largest.bytes) {
      largest = {previous_end, begin - previous_end};
    }
    previous_end = end;
    maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return largest;
}

// Divides the middle of the largest gap among the process's backings. A process
// has one address space, and so one of these.
//
// Thread-safe.
class UnusedAddresses {
 public:
  // Returns the process's instance. Returns null unless a limit keeps the
  // process's other mappings from growing across the margins.
  static UnusedAddresses* IfLimited() {
    const size_t limit = MaxAddressBytes();
    if (limit == SIZE_MAX) return nullptr;
    // A static's guard would not do: a child made by fork could find it held.
    static constinit std::atomic<UnusedAddresses*> published = nullptr;
    UnusedAddresses* instance = published.load();
    if (instance == nullptr) {
      std::unique_ptr<UnusedAddresses> fresh(new UnusedAddresses(LargestGap()));
      if (published.compare_exchange_strong(instance, fresh.get())) {
        instance = fresh.release();
      }
    }
    return limit < instance->margin_bytes_ ? instance : nullptr;
  }

  size_t LargestFreeBytes() {
    const MutexLock lock(mutex_);
    size_t largest = 0;
    ranges_.ForEachFree([&](const Ranges::Range& range) {
      largest = std::max(largest, range.size());
      return true;
    });
    return largest;
  }

  // Returns a range of `bytes`, or null if there is no room.
  Ranges::Range* Take(size_t bytes) {
    const MutexLock lock(mutex_);
    return ranges_.Take(bytes);
  }

  void Free(Ranges::Range& range) {
    const MutexLock lock(mutex_);
    range.Free();
  }

 private:
  explicit UnusedAddresses(PageTable::Run gap)
      : margin_bytes_(gap.bytes / 8),
        ranges_(RoundUp(gap.begin + margin_bytes_, kHostPageSize),
                RoundUp(gap.begin + gap.bytes - margin_bytes_, kHostPageSize)) {
  }

  // How much is left alone at each end of the gap.
  const size_t margin_bytes_;
  ForkSafeMutex mutex_;
  Ranges ranges_ ABSL_GUARDED_BY(mutex_);
};

class OnDemandBacking final : public PagedBacking {
 public:
  // Takes over `range`, which came from `addresses`.
  OnDemandBacking(UnusedAddresses& addresses, Ranges::Range& range, int fd)
      : addresses_(addresses),
        range_(range),
        base_(range.offset()),
        capacity_(range.size()),
        fd_(fd),
        mapped_(base_, kHostPageSize) {}

  ~OnDemandBacking() override {
    Release(0, capacity_);
    addresses_.Free(range_);
  }

  Layout layout() const override {
    return {ToPointer(base_), capacity_, kHostPageSize};
  }

  absl::Status Commit(size_t offset, size_t bytes) override {
    for (const PageTable::Run& run :
         mapped_.MissingRuns(base_ + offset, base_ + offset + bytes)) {
      TANDEM_RETURN_IF_ERROR(Map(run));
      mapped_.SetCommitted(run, /*committed=*/true);
    }
    return absl::OkStatus();
  }

  void Release(size_t offset, size_t bytes) override {
    for (const PageTable::Run& run :
         mapped_.CommittedRunsWithin(base_ + offset, base_ + offset + bytes)) {
      if (munmap(ToPointer(run.begin), run.bytes) == 0) {
        mapped_.SetCommitted(run, /*committed=*/false);
      } else {
        // At the kernel's limit on mappings, only the memory can be returned.
        madvise(ToPointer(run.begin), run.bytes, MADV_DONTNEED);
      }
    }
  }

 private:
  // Maps `run` for reading and writing, unless something else is there.
  absl::Status Map(const PageTable::Run& run) const {
    const bool is_private = fd_ == -1;
    TANDEM_RETURN_IF_ERROR(
        is_private ? CheckMemoryAvailable(run.bytes, "the allocator")
                   : CheckAddressesAvailable(run.bytes, "the allocator"));
    std::byte* const wanted = ToPointer(run.begin);
    void* const data =
        mmap(wanted, run.bytes, PROT_READ | PROT_WRITE,
             MAP_FIXED_NOREPLACE | MAP_NORESERVE |
                 (is_private ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED),
             fd_, is_private ? 0 : static_cast<off_t>(run.begin - base_));
    if (data == wanted) {
      // A core dump would fill in the holes of a memory file.
      madvise(data, run.bytes, is_private ? MADV_HUGEPAGE : MADV_DONTDUMP);
      return absl::OkStatus();
    }
    // Before Linux 4.17, a mapping whose addresses are taken goes elsewhere.
    const int error_number = data == MAP_FAILED ? errno : EEXIST;
    if (data != MAP_FAILED) munmap(data, run.bytes);
    return SystemError(absl::StrFormat("cannot map %d bytes", run.bytes),
                       error_number);
  }

  UnusedAddresses& addresses_;
  Ranges::Range& range_;
  const uintptr_t base_;
  const size_t capacity_;
  const int fd_;
  // The pages that this backing has mapped. It never unmaps any others.
  PageTable mapped_;
};

}  // namespace

size_t HostAddressBudget() {
  UnusedAddresses* const addresses = UnusedAddresses::IfLimited();
  if (addresses == nullptr) return AddressBudget();
  // No backing can use more than the limit, and each leaves room for others.
  return std::max(AddressBudget(), std::min(MaxAddressBytes(),
                                            addresses->LargestFreeBytes() / 4));
}

std::unique_ptr<PagedBacking> NewOnDemandBacking(size_t capacity, int fd) {
  UnusedAddresses* const addresses = UnusedAddresses::IfLimited();
  Ranges::Range* const range =
      addresses == nullptr ? nullptr : addresses->Take(capacity);
  if (range == nullptr) return nullptr;
  return std::make_unique<OnDemandBacking>(*addresses, *range, fd);
}

}  // namespace tandem::allocator
