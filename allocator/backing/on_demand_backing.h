// A host backing for a process whose address space is limited, as by
// `ulimit -v`.
//
// A paged backing needs one range of addresses that never moves. Reserving that
// range is normally free, but under a limit it counts as if it were memory. So
// this backing reserves nothing: it takes a range from a part of the address
// space that the kernel does not hand out, maps each page when it is committed,
// and unmaps it when it is released.
//
// That part is the middle of the largest gap between the process's mappings.
// The kernel places new mappings next to existing ones, and the limit is less
// than the margin at either end of the gap. If a program does map something
// there, committing those pages fails, and its mapping is left alone.

#ifndef TANDEM_ALLOCATOR_BACKING_ON_DEMAND_BACKING_H_
#define TANDEM_ALLOCATOR_BACKING_ON_DEMAND_BACKING_H_

#include <cstddef>
#include <memory>

#include "tandem/core/backing.h"

namespace tandem::allocator {

// Returns how large a range of addresses one host backing should have at most
// by default. Thread-safe.
size_t HostAddressBudget();

// Returns a backing of `capacity` bytes, a multiple of kHostPageSize. Its pages
// are those of the memory file `fd`, which must outlive it, or private memory
// if `fd` is -1. Committing a page that is already committed does nothing.
//
// Returns null if addresses are not limited, or if no range is available. The
// caller then reserves a range instead. Thread-safe.
std::unique_ptr<PagedBacking> NewOnDemandBacking(size_t capacity, int fd = -1);

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_BACKING_ON_DEMAND_BACKING_H_
