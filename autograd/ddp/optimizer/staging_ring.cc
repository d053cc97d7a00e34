#include "tandem/autograd/ddp/optimizer/staging_ring.h"

#include <algorithm>

#include "tandem/core/status.h"

namespace tandem::autograd::ddp {

absl::Status StagingRing::Stage(
    absl::Span<const int64_t> shape, DType dtype,
    absl::FunctionRef<absl::StatusOr<Use>(const Tensor& buffer)> issue) {
  constexpr size_t kAlignment = 64;
  TANDEM_ASSIGN_OR_RETURN(const Footprint size, FootprintOf(shape, {}, dtype));
  size_t begin = in_use_.empty() ? 0 : in_use_.back().end;
  begin = (begin + kAlignment - 1) / kAlignment * kAlignment;
  if (begin + size.bytes > block_.size()) begin = 0;
  const size_t end = begin + size.bytes;
  const auto is_in_the_way = [&](const Buffer& buffer) {
    return buffer.begin < end && begin < buffer.end;
  };
  // The search is linear, so many small buffers must not pile up.
  constexpr size_t kMaxBuffers = 64;
  while (in_use_.size() >= kMaxBuffers ||
         std::ranges::any_of(in_use_, is_in_the_way)) {
    TANDEM_RETURN_IF_ERROR(FinishOldest());
  }
  TANDEM_ASSIGN_OR_RETURN(const Tensor buffer,
                          Tensor::View(block_, shape, {}, begin, dtype));
  TANDEM_ASSIGN_OR_RETURN(Use use, issue(buffer));
  in_use_.push_back({begin, end, std::move(use)});
  return absl::OkStatus();
}

absl::Status StagingRing::Drain() {
  while (!in_use_.empty()) TANDEM_RETURN_IF_ERROR(FinishOldest());
  return absl::OkStatus();
}

absl::Status StagingRing::FinishOldest() {
  Use use = std::move(in_use_.front().use);
  in_use_.pop_front();
  TANDEM_RETURN_IF_ERROR(use.done.Wait());
  return use.finish ? use.finish() : absl::OkStatus();
}

}  // namespace tandem::autograd::ddp
