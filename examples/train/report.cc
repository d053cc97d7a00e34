#include "report.h"

#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "nlohmann/json.hpp"
#include "tandem/core/status.h"

namespace example {

using tandem::ReduceOp;
using tandem::Tensor;

absl::Status Report::CheckWritable(const std::string& path) {
  if (path.empty()) return absl::OkStatus();
  std::error_code ignored;
  const bool existed =
      std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
  // Opening for appending does not erase an existing report.
  if (!std::ofstream(path, std::ios::app)) {
    return tandem::SystemError("cannot write the report " + path);
  }
  if (!existed) std::filesystem::remove(path, ignored);
  return absl::OkStatus();
}

absl::Status Report::Inspect(
    const tandem::c10d::ProcessGroup& group,
    absl::Span<const tandem::autograd::Variable> parameters) {
  // Each rank compares its parameters with rank 0's, and an allreduce then
  // combines the answers. It goes in pieces, so as not to add to the peak
  // memory.
  constexpr int64_t kPiece = 1 << 18;
  replicas_identical = true;
  for (const auto& parameter : parameters) {
    TANDEM_ASSIGN_OR_RETURN(const Tensor value, parameter.value().Contiguous());
    TANDEM_ASSIGN_OR_RETURN(const Tensor flat, value.Reshape({value.numel()}));
    for (int64_t first = 0; first < flat.numel(); first += kPiece) {
      const Tensor own =
          *flat.Slice(0, first, std::min(first + kPiece, flat.numel()));
      TANDEM_ASSIGN_OR_RETURN(const Tensor from_rank_zero, own.Clone());
      TANDEM_RETURN_IF_ERROR(group.Broadcast(from_rank_zero, 0).Wait());
      replicas_identical &=
          std::memcmp(from_rank_zero.data(), own.data(), own.nbytes()) == 0;
    }
  }
  TANDEM_RETURN_IF_ERROR(
      group
          .AllReduce(Tensor::Borrow(absl::MakeSpan(&replicas_identical, 1)),
                     ReduceOp::kBitAnd)
          .Wait());

  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  // Linux reports ru_maxrss in KiB.
  peak_rss_bytes = int64_t{usage.ru_maxrss} * 1024;
  return group
      .AllReduce(Tensor::Borrow(absl::MakeSpan(&peak_rss_bytes, 1)),
                 ReduceOp::kMax)
      .Wait();
}

absl::Status Report::Write(const std::string& path) const {
  nlohmann::json json = {{"epoch_seconds", epoch_seconds},
                         {"backing_calls", backing_calls},
                         {"test_accuracy", test_accuracy},
                         {"replicas_identical", replicas_identical},
                         {"peak_rss_bytes", peak_rss_bytes}};
  if (recovery) {
    json["final_ranks"] = recovery->final_ranks;
    json["recovery_seconds"] = recovery->recovery_seconds;
    json["full_size_seconds"] = recovery->full_size_seconds;
  }
  return WriteText(path, json.dump(2));
}

absl::Status Report::WriteText(const std::string& path,
                               const std::string& text) {
  if (path.empty()) return absl::OkStatus();
  std::ofstream file(path);
  file << text << '\n' << std::flush;
  return file ? absl::OkStatus()
              : tandem::SystemError("cannot write the report " + path);
}

}  // namespace example
