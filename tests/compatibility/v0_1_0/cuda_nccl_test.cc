// Uses what //core/cuda and //c10d/nccl declared in release 0.1.0. BUILD hides
// any GPU, so each call gives its error.

#include <memory>

#include "gtest/gtest.h"
#include "tandem/c10d/nccl/nccl.h"
#include "tandem/c10d/process_group.h"
#include "tandem/c10d/store/memory_store.h"
#include "tandem/core/cuda/cuda.h"

namespace tandem::compatibility {
namespace {

TEST(CudaTest, GivesErrorsWithoutAGpu) {
  EXPECT_EQ(cuda::DeviceCount().value_or(0), 0);
  const absl::StatusOr<Device> gpu = cuda::OpenDevice(0);
  EXPECT_FALSE(gpu.ok());
  CUstream_st* const native = cuda::NativeStream(Stream());
  EXPECT_TRUE(native == nullptr);
  const absl::StatusOr<Stream> stream = cuda::WrapStream(Device::Cpu(), native);
  EXPECT_TRUE(absl::IsInvalidArgument(stream.status()));
  EXPECT_FALSE(cuda::WrapStream(Device::Cpu(), native, [] {}).ok());
}

TEST(NcclTest, GivesAnErrorWithoutAGpu) {
  for (const c10d::BackendFactory& backend :
       {c10d::NcclBackend(0), c10d::NcclBackend(0, {.address = "127.0.0.1"})}) {
    EXPECT_FALSE(c10d::ProcessGroup::Create(
                     {.rank = 0,
                      .size = 1,
                      .store = std::make_shared<c10d::MemoryStore>(),
                      .backend = backend})
                     .ok());
  }
}

}  // namespace
}  // namespace tandem::compatibility
