// Implements allocator/caching_allocator.h. The handle validates arguments and
// forwards to the Cache (cache.h) that its copies share.

#include "tandem/allocator/caching_allocator.h"

#include <utility>

#include "tandem/allocator/cache/cache.h"
#include "tandem/core/status.h"

namespace tandem::allocator {
namespace {

// Downcasts the implementation of a CachingAllocator, which is always a Cache.
Cache& CacheOf(tandem::internal::AllocatorImpl* impl) {
  return *static_cast<Cache*>(impl);
}

}  // namespace

absl::StatusOr<CachingAllocator> CachingAllocator::Create(const Device& device,
                                                          Options options) {
  const absl::StatusOr<Options> complete =
      internal::CompleteOptions(device, std::move(options));
  TANDEM_RETURN_IF_ERROR(Annotate(complete.status(), "CachingAllocator"));
  return CachingAllocator(Allocator(MakeRef<Cache>(device, *complete)));
}

std::optional<CachingAllocator> CachingAllocator::From(
    const Allocator& allocator) {
  CachingAllocator caching(allocator);
  if (dynamic_cast<Cache*>(caching.impl()) == nullptr) return std::nullopt;
  return caching;
}

Stats CachingAllocator::stats() const { return CacheOf(impl()).stats(); }

void CachingAllocator::Trim() const { CacheOf(impl()).Trim(); }

Future<Offer> CachingAllocator::Export(const Storage& block) const {
  const auto refuse = [](const char* reason) {
    return Future<Offer>(InvalidArgument("Export: %s", reason));
  };
  if (block.allocator() != *this) {
    return refuse("the block does not come from this allocator");
  }
  Exporter& exporter = CacheOf(impl()).exporter();
  if (!exporter.can_share()) {
    return refuse("the allocator was not made with MemoryKind::kShareable");
  }
  if (CacheOf(impl()).belongs_to_parent()) {
    return Future<Offer>(ForkStamp::Error("the allocator's memory"));
  }
  // Publish the offer only when the stream has finished its queued work. An
  // importer cannot wait for this stream, nor for the block's previous owner,
  // for which the stream may itself still be waiting.
  return block.stream().Record().Then(
      [&exporter, block] { return exporter.Export(block); });
}

absl::Status CachingAllocator::RouteCaptures(
    const std::optional<CachingAllocator>& pool) const {
  Cache& cache = CacheOf(impl());
  if (cache.for_graphs()) {
    return InvalidArgument("RouteCaptures: this is itself a pool for graphs");
  }
  if (pool &&
      (!CacheOf(pool->impl()).for_graphs() || pool->device() != device())) {
    return InvalidArgument(
        "RouteCaptures: the pool must be made with for_graphs, on %s",
        device().name());
  }
  cache.set_graph_pool(Ref<tandem::internal::AllocatorImpl>::Share(
      pool ? pool->impl() : nullptr));
  return absl::OkStatus();
}

absl::Status CachingAllocator::CheckStreams() const {
  return CacheOf(impl()).CheckStreams();
}

void CachingAllocator::StartTrace(size_t max_events) const {
  CacheOf(impl()).StartTrace(max_events);
}

Trace CachingAllocator::StopTrace() const {
  return CacheOf(impl()).StopTrace();
}

Snapshot CachingAllocator::TakeSnapshot() const {
  return CacheOf(impl()).TakeSnapshot();
}

}  // namespace tandem::allocator
