#include "tandem/autograd/ddp/reducer/bucket_memory.h"

#include "tandem/allocator/caching_allocator.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

// Trimming takes time in proportion to the number of blocks, so it is not done
// for each of many small buckets.
constexpr size_t kMinTrimmedBytes = size_t{256} << 10;

// Drops `block`. Unless it is small, also returns its allocator's unused memory
// to the system.
void FreeAndTrim(Storage& block) {
  const auto caching = allocator::CachingAllocator::From(block.allocator());
  const bool is_large = block.size() >= kMinTrimmedBytes;
  block = Storage();
  if (caching && is_large) caching->Trim();
}

// Owns a bucket that lies in a block of the group's memory.
class BucketOwner final : public ::tandem::internal::StorageOwner {
 public:
  BucketOwner(const Storage& block, const OpContext& parameter_context)
      : group_allocator_(block.allocator()),
        parameter_allocator_(parameter_context.allocator),
        block_(Storage::Wrap(
            block.data(), block.size(),
            [held = block]() mutable { FreeAndTrim(held); },
            parameter_context.stream)) {
    set_stream(parameter_context.stream);
  }

  Allocator allocator() const override { return group_allocator_; }
  Allocator allocator_for_results() const override {
    return parameter_allocator_;
  }

 private:
  void Destroy() override {
    ConsumeUses([&](const Stream& user) { block_.RecordStream(user); });
    delete this;
  }

  const Allocator group_allocator_;
  const Allocator parameter_allocator_;
  // The block, wrapped so that it is freed only once the streams that use it
  // have passed. Until then, trimming could not return it.
  const Storage block_;
};

}  // namespace

absl::StatusOr<Tensor> AllocateBucket(int64_t count, DType dtype,
                                      const OpContext& parameter_context,
                                      const Allocator& group_allocator) {
  const Device device = parameter_context.stream.device();
  const bool is_same_device = group_allocator.device() == device;
  // A device of host streams can use the CPU's memory too.
  if (!is_same_device &&
      !(group_allocator.device().is_cpu() && device.has_host_memory())) {
    return parameter_context.New({count}, dtype);
  }
  TANDEM_ASSIGN_OR_RETURN(
      const Tensor block,
      Tensor::Empty({count}, dtype, group_allocator,
                    is_same_device ? parameter_context.stream : Stream()));
  return Tensor::View(
      Storage(block.data(), block.nbytes(),
              MakeRef<BucketOwner>(block.storage(), parameter_context)),
      {count}, dtype);
}

}  // namespace tandem::autograd::ddp
