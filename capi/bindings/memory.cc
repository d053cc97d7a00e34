// The functions of the C ABI for streams, allocators and blocks.

#include <utility>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/capi/bindings/boundary.h"
#include "tandem/capi/gpu/gpu.h"

namespace tandem::capi {

using allocator::CachingAllocator;

extern "C" {

tandem_error* tandem_stream_wrap_cuda(int cuda_device, void* cuda_stream,
                                      tandem_stream** stream) {
  return MakeHandle(stream,
                    [&] { return OpenCudaStream(cuda_device, cuda_stream); });
}

void tandem_stream_release(tandem_stream* stream) { delete stream; }

tandem_error* tandem_allocator_create(const tandem_allocator_options* options,
                                      tandem_allocator** allocator) {
  return MakeHandle(allocator, [&]() -> absl::StatusOr<CachingAllocator> {
    TANDEM_ASSIGN_OR_RETURN(const tandem_allocator_options given,
                            ReadStruct(options, "tandem_allocator_options"));
    allocator::Options settings;
    if (given.limit_bytes != 0) settings.limit_bytes = given.limit_bytes;
    if (given.alignment != 0) settings.alignment = given.alignment;
    Stream default_stream;
    if (given.on_gpu != 0) {
      TANDEM_ASSIGN_OR_RETURN(default_stream,
                              OpenCudaStream(given.cuda_device, nullptr));
    }
    return CachingAllocator::Create(default_stream.device(),
                                    std::move(settings));
  });
}

tandem_error* tandem_allocator_stats(const tandem_allocator* allocator,
                                     tandem_memory_stats* stats) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(
        CheckNotNull({{allocator, "allocator"}, {stats, "stats"}}));
    TANDEM_RETURN_IF_ERROR(ReadStruct(stats, "tandem_memory_stats").status());
    // The allocator of a group with no memory of its own has no counters.
    const auto caching = CachingAllocator::From(allocator->allocator);
    const allocator::Stats now =
        caching ? caching->stats() : allocator::Stats();
    *stats = {stats->struct_size, now.live_bytes,          now.peak_live_bytes,
              now.reserved_bytes, now.peak_reserved_bytes, now.backing_calls};
    return absl::OkStatus();
  });
}

tandem_error* tandem_allocator_trim(tandem_allocator* allocator) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{allocator, "allocator"}}));
    const auto caching = CachingAllocator::From(allocator->allocator);
    if (caching) caching->Trim();
    return absl::OkStatus();
  });
}

void tandem_allocator_release(tandem_allocator* allocator) { delete allocator; }

tandem_error* tandem_allocate(tandem_allocator* allocator, size_t bytes,
                              const tandem_stream* stream,
                              tandem_block** block) {
  return MakeHandle(block, [&]() -> absl::StatusOr<Storage> {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{allocator, "allocator"}}));
    return stream != nullptr
               ? allocator->allocator.Allocate(bytes, stream->stream)
               : allocator->allocator.Allocate(bytes);
  });
}

void* tandem_block_data(const tandem_block* block) {
  return block != nullptr ? block->storage.data() : nullptr;
}

tandem_error* tandem_block_record_stream(tandem_block* block,
                                         const tandem_stream* stream) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{block, "block"}}));
    if (stream != nullptr) block->storage.RecordStream(stream->stream);
    return absl::OkStatus();
  });
}

void tandem_block_free(tandem_block* block) { delete block; }

}  // extern "C"
}  // namespace tandem::capi
