#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_CUDA_BLOCK_TABLE_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_CUDA_BLOCK_TABLE_H_

#include <cstddef>
#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "tandem/integrations/pytorch/native/owned.h"

namespace tandem::pytorch {

// Tandem's caching allocator for each GPU, behind the interface of PyTorch's
// CUDAPluggableAllocator. That names a block by its address and a stream by its
// cudaStream_t, so this class keeps the handles that belong to them. It uses
// nothing of PyTorch's, so that the GPU tests can run it.
//
// Each method that can fail returns the error, or null.
//
// Thread-safe.
class BlockTable {
 public:
  // Sets `*address` to a new block on the GPU `device`, which is ready for work
  // on `cuda_stream`. For no bytes it sets null, as PyTorch's allocator does.
  Owned<tandem_error> Allocate(size_t bytes, int device, void* cuda_stream,
                               void** address);

  // Frees the block at `address`. It ignores any other address.
  void Free(void* address);

  // Keeps the block at `address` from reuse until the work that is queued on
  // `cuda_stream` when it is freed has finished. It ignores any other address,
  // since PyTorch also asks this for memory that it does not own.
  Owned<tandem_error> RecordStream(void* address, void* cuda_stream);

  // Returns the cached memory of every GPU to the driver.
  Owned<tandem_error> Trim();

  // Fills in the counters of the GPU `device`.
  Owned<tandem_error> ReadStats(int device, tandem_memory_stats& stats);

 private:
  struct Block {
    Owned<tandem_block> handle;
    int device;
  };

  // These two set their last argument to a handle, which they create on first
  // use and keep for ever. They require `mutex_`.
  Owned<tandem_error> FindAllocator(int device, tandem_allocator*& allocator);
  Owned<tandem_error> FindStream(int device, void* cuda_stream,
                                 tandem_stream*& stream);

  // It is not held while a block is allocated or freed, which may have to wait.
  std::mutex mutex_;
  std::map<int, Owned<tandem_allocator>> allocators_;
  std::map<std::pair<int, void*>, Owned<tandem_stream>> streams_;
  std::unordered_map<void*, Block> blocks_;
};

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_CUDA_BLOCK_TABLE_H_
