#ifndef TANDEM_ALLOCATOR_TESTING_UNITS_H_
#define TANDEM_ALLOCATOR_TESTING_UNITS_H_

#include <cstddef>

namespace tandem::allocator {

inline constexpr size_t kMiB = 1 << 20;

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_TESTING_UNITS_H_
