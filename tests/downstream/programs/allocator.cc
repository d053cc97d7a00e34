#include <iostream>

#include "tandem/allocator/caching_allocator.h"

int main() {
  const auto allocator =
      tandem::allocator::CachingAllocator::Create(tandem::Device::Cpu())
          .value();
  const tandem::Storage block = allocator.Allocate(1000).value();
  std::cout << allocator.stats().live_bytes << " live bytes\n";
}
