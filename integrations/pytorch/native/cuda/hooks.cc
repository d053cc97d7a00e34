#include "tandem/integrations/pytorch/native/cuda/hooks.h"

#include <c10/util/Exception.h>

#include "tandem/integrations/pytorch/native/cuda/block_table.h"

namespace tandem::pytorch {
namespace {

// The table is never destroyed, since tensors may be freed during the exit.
BlockTable& TheTable() {
  static BlockTable& table = *new BlockTable;
  return table;
}

// Throws `error` unless it is null: as torch.OutOfMemoryError if it is that,
// and otherwise as a RuntimeError.
void CheckAllocator(const Owned<tandem_error>& error) {
  const char* const message = tandem_error_message(error.get());
  TORCH_CHECK_WITH(OutOfMemoryError,
                   tandem_error_code(error.get()) != TANDEM_RESOURCE_EXHAUSTED,
                   "CUDA out of memory. tandem: ", message);
  TORCH_CHECK(!error, "tandem: ", message);
}

}  // namespace

void* TandemCudaAllocate(size_t bytes, int device, void* cuda_stream) {
  void* address = nullptr;
  CheckAllocator(TheTable().Allocate(bytes, device, cuda_stream, &address));
  return address;
}

void TandemCudaFree(void* address, size_t /*bytes*/, int /*device*/,
                    void* /*cuda_stream*/) {
  TheTable().Free(address);
}

void TandemCudaRecordStream(void* address, void* cuda_stream) {
  CheckAllocator(TheTable().RecordStream(address, cuda_stream));
}

void TandemCudaEmptyCache() { CheckAllocator(TheTable().Trim()); }

tandem_memory_stats CudaMemoryStats(int device) {
  tandem_memory_stats stats = {};
  CheckAllocator(TheTable().ReadStats(device, stats));
  return stats;
}

}  // namespace tandem::pytorch
