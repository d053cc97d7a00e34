#include "tandem/autograd/ddp/reducer/metadata_collectives.h"

#include <algorithm>
#include <optional>
#include <string_view>

#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

// Hashes a tensor's type and shape, `device_number` and `role`. It does not use
// Abseil's hashes, because those differ between processes.
int64_t Fingerprint(const Tensor& tensor, size_t device_number,
                    std::string_view role) {
  constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
  uint64_t hash =
      (device_number << 8) + static_cast<uint64_t>(tensor.dtype()) + 1;
  for (const int64_t extent : tensor.shape()) {
    hash = hash * kOddMultiplier + static_cast<uint64_t>(extent) + 1;
  }
  for (const char letter : role) {
    hash = hash * kOddMultiplier + static_cast<unsigned char>(letter);
  }
  return static_cast<int64_t>(hash);
}

// Returns the first index at which the ranks' `numbers` differ, or nullopt if
// they are all equal. Every rank must pass equally many.
absl::StatusOr<std::optional<size_t>> FirstDifference(
    const MetadataCollectives& metadata,
    const MetadataCollectives::Numbers& numbers) {
  TANDEM_ASSIGN_OR_RETURN(const auto least,
                          metadata.AllReduceAndWait(numbers, ReduceOp::kMin));
  TANDEM_ASSIGN_OR_RETURN(const auto most,
                          metadata.AllReduceAndWait(numbers, ReduceOp::kMax));
  if (least == most) return std::nullopt;
  return std::ranges::mismatch(least, most).in1 - least.begin();
}

}  // namespace

absl::StatusOr<MetadataCollectives> MetadataCollectives::Create(
    const c10d::ProcessGroup& group) {
  TANDEM_ASSIGN_OR_RETURN(Stream stream,
                          group.allocator().device().NewStream());
  return MetadataCollectives(group, {std::move(stream), group.allocator()});
}

Future<> MetadataCollectives::RunOnGroupDevice(
    const Tensor& numbers,
    absl::FunctionRef<Future<>(const Tensor&)> collective) const {
  if (op_context_.stream.is_cpu()) return collective(numbers);
  const absl::StatusOr<Tensor> copy = op_context_.Copy(numbers);
  if (!copy.ok()) return Future<>(copy.status());
  return collective(*copy).Then([numbers, copy = *copy] {
    return numbers.CopyFrom(copy, copy.storage().stream());
  });
}

Future<> MetadataCollectives::AllReduce(const Tensor& numbers,
                                        ReduceOp op) const {
  return RunOnGroupDevice(numbers, [&](const Tensor& tensor) {
    return group_.AllReduce(tensor, op);
  });
}

absl::StatusOr<MetadataCollectives::Numbers>
MetadataCollectives::AllReduceAndWait(Numbers numbers, ReduceOp op) const {
  TANDEM_RETURN_IF_ERROR(
      AllReduce(Tensor::Borrow(absl::MakeSpan(numbers)), op).Wait());
  return numbers;
}

Future<> MetadataCollectives::Broadcast(const Tensor& numbers, int root) const {
  return RunOnGroupDevice(numbers, [&](const Tensor& tensor) {
    return group_.Broadcast(tensor, root);
  });
}

absl::StatusOr<MetadataCollectives::Numbers>
MetadataCollectives::BroadcastFromRankZero(Numbers numbers) const {
  TANDEM_RETURN_IF_ERROR(
      Broadcast(Tensor::Borrow(absl::MakeSpan(numbers)), 0).Wait());
  return numbers;
}

absl::Status MetadataCollectives::CheckParametersMatch(
    absl::Span<const Tensor> parameters, absl::Span<const std::string> names,
    absl::Span<const std::string> roles) const {
  TANDEM_ASSIGN_OR_RETURN(std::optional<size_t> index,
                          FirstDifference(*this, {std::ssize(parameters)}));
  if (index) {
    return FailedPrecondition(
        "ranks disagree on the number of parameters: rank %d has %d",
        group_.rank(), parameters.size());
  }
  const auto role_suffix = [&](size_t position) {
    return roles.empty() ? std::string() : ", " + roles[position];
  };
  // Devices are numbered in the order of their first use, since each rank may
  // have a different GPU.
  std::vector<Device> devices;
  Numbers fingerprints;
  for (const Tensor& parameter : parameters) {
    const Device device = parameter.storage().stream().device();
    const size_t number = std::ranges::find(devices, device) - devices.begin();
    if (number == devices.size()) devices.push_back(device);
    fingerprints.push_back(
        Fingerprint(parameter, number, role_suffix(fingerprints.size())));
  }
  TANDEM_ASSIGN_OR_RETURN(index, FirstDifference(*this, fingerprints));
  if (!index) return absl::OkStatus();
  const bool has_name = *index < names.size() && !names[*index].empty();
  return FailedPrecondition(
      "ranks disagree on parameter %d%s: rank %d has %s%s", *index,
      has_name ? " (" + names[*index] + ")" : "", group_.rank(),
      DescribeWithDevice(parameters[*index]), role_suffix(*index));
}

absl::StatusOr<std::string> BroadcastText(const c10d::ProcessGroup& group,
                                          std::string text, int root) {
  TANDEM_ASSIGN_OR_RETURN(const MetadataCollectives metadata,
                          MetadataCollectives::Create(group));
  uint64_t size = text.size();
  TANDEM_RETURN_IF_ERROR(
      metadata.Broadcast(Tensor::Borrow(absl::MakeSpan(&size, 1)), root)
          .Wait());
  text.resize(size);
  TANDEM_RETURN_IF_ERROR(
      metadata.Broadcast(Tensor::Borrow(absl::MakeSpan(text)), root).Wait());
  return text;
}

}  // namespace tandem::autograd::ddp
