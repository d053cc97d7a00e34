#include "tandem/integrations/pytorch/native/cuda/block_table.h"

#include <vector>

namespace tandem::pytorch {
namespace {

using Error = Owned<tandem_error>;

// The alignment of PyTorch's own allocator, on which kernels may rely.
constexpr size_t kAlignment = 512;

}  // namespace

Error BlockTable::Allocate(size_t bytes, int device, void* cuda_stream,
                           void** address) {
  *address = nullptr;
  if (bytes == 0) return nullptr;
  tandem_allocator* allocator = nullptr;
  tandem_stream* stream = nullptr;
  std::unique_lock lock(mutex_);
  if (Error error = FindAllocator(device, allocator)) return error;
  if (Error error = FindStream(device, cuda_stream, stream)) return error;
  lock.unlock();

  Owned<tandem_block> block;
  if (Error error{tandem_allocate(allocator, bytes, stream, Out(block))}) {
    return error;
  }
  void* const data = tandem_block_data(block.get());
  lock.lock();
  blocks_.emplace(data, Block{std::move(block), device});
  *address = data;
  return nullptr;
}

void BlockTable::Free(void* address) {
  decltype(blocks_)::node_type freed;  // Destroyed after the lock is released.
  const std::lock_guard lock(mutex_);
  freed = blocks_.extract(address);
}

Error BlockTable::RecordStream(void* address, void* cuda_stream) {
  const std::lock_guard lock(mutex_);
  const auto found = blocks_.find(address);
  if (found == blocks_.end()) return nullptr;
  const Block& block = found->second;
  tandem_stream* stream = nullptr;
  if (Error error = FindStream(block.device, cuda_stream, stream)) return error;
  return Error(tandem_block_record_stream(block.handle.get(), stream));
}

Error BlockTable::Trim() {
  std::vector<tandem_allocator*> all;
  std::unique_lock lock(mutex_);
  for (const auto& [device, allocator] : allocators_) {
    if (allocator) all.push_back(allocator.get());
  }
  lock.unlock();
  for (tandem_allocator* allocator : all) {
    if (Error error{tandem_allocator_trim(allocator)}) return error;
  }
  return nullptr;
}

Error BlockTable::ReadStats(int device, tandem_memory_stats& stats) {
  tandem_allocator* allocator = nullptr;
  std::unique_lock lock(mutex_);
  if (Error error = FindAllocator(device, allocator)) return error;
  lock.unlock();
  stats = {sizeof stats};
  return Error(tandem_allocator_stats(allocator, &stats));
}

Error BlockTable::FindAllocator(int device, tandem_allocator*& allocator) {
  Owned<tandem_allocator>& kept = allocators_[device];
  const tandem_allocator_options options = {.struct_size = sizeof options,
                                            .alignment = kAlignment,
                                            .on_gpu = 1,
                                            .cuda_device = device};
  Error error;
  if (!kept) error.reset(tandem_allocator_create(&options, Out(kept)));
  allocator = kept.get();
  return error;
}

Error BlockTable::FindStream(int device, void* cuda_stream,
                             tandem_stream*& stream) {
  Owned<tandem_stream>& kept = streams_[{device, cuda_stream}];
  Error error;
  if (!kept) {
    error.reset(tandem_stream_wrap_cuda(device, cuda_stream, Out(kept)));
  }
  stream = kept.get();
  return error;
}

}  // namespace tandem::pytorch
