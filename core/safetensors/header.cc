#include "tandem/core/safetensors/header.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "nlohmann/json.hpp"
#include "tandem/core/status.h"

namespace tandem::internal {
namespace {

using Entry = SafetensorsFile::Entry;
using Json = nlohmann::json;

constexpr char kMetadataKey[] = "__metadata__";

// The format's names of the element types, in the order of DType.
constexpr std::array<std::string_view, 13> kTypeNames = {
    "F32", "F64", "F16", "BF16", "I8",  "I16", "I32",
    "I64", "U8",  "U16", "U32",  "U64", "BOOL"};

// Returns the member `key` of `object`, which must be an array of numbers from
// 0 to 2^63 - 1.
absl::StatusOr<Dims> SizesAt(const Json& object, const char* key) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX;
  };
  const auto found = object.find(key);
  if (found == object.end() || !found->is_array() ||
      !std::all_of(found->begin(), found->end(), is_size)) {
    return DataLoss("its \"%s\" is not a list of sizes", key);
  }
  Dims sizes;
  for (const Json& value : *found) sizes.push_back(value.get<int64_t>());
  return sizes;
}

absl::StatusOr<Entry> ParseEntry(const Json& object) {
  const auto type = object.find("dtype");
  if (type == object.end() || !type->is_string()) {
    return DataLoss("it has no \"dtype\"");
  }
  Entry entry = {.type_name = type->get<std::string>()};
  TANDEM_ASSIGN_OR_RETURN(entry.shape, SizesAt(object, "shape"));
  TANDEM_ASSIGN_OR_RETURN(const Dims offsets, SizesAt(object, "data_offsets"));
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    return DataLoss("its \"data_offsets\" are not a begin and an end");
  }
  entry.begin = offsets[0];
  entry.end = offsets[1];
  const auto known = std::ranges::find(kTypeNames, entry.type_name);
  if (known == kTypeNames.end()) return entry;
  entry.dtype = static_cast<DType>(known - kTypeNames.begin());
  const auto footprint = FootprintOf(entry.shape, {}, *entry.dtype);
  if (!footprint.ok()) return DataLoss("%s", MessageOf(footprint.status()));
  if (footprint->bytes != entry.end - entry.begin) {
    return DataLoss("it has %d bytes, and %s%s takes %d",
                    entry.end - entry.begin, NameOf(*entry.dtype),
                    ShapeToString(entry.shape), footprint->bytes);
  }
  return entry;
}

absl::StatusOr<std::map<std::string, std::string>> ParseMetadata(
    const Json& object) {
  std::map<std::string, std::string> metadata;
  if (object.is_null()) return metadata;
  if (!object.is_object()) return DataLoss("its metadata is not an object");
  for (const auto& item : object.items()) {
    if (!item.value().is_string()) {
      return DataLoss("its metadata %s is not a string", Quoted(item.key()));
    }
    metadata[item.key()] = item.value().get<std::string>();
  }
  return metadata;
}

// Fails unless the tensors fill `data_bytes` with no gap and no overlap.
absl::Status CheckTiling(const std::map<std::string, Entry>& entries,
                         uint64_t data_bytes) {
  std::vector<std::tuple<uint64_t, uint64_t, std::string_view>> ranges;
  ranges.reserve(entries.size());
  for (const auto& [name, entry] : entries) {
    ranges.emplace_back(entry.begin, entry.end, name);
  }
  std::ranges::sort(ranges);
  uint64_t expected = 0;
  for (const auto& [begin, end, name] : ranges) {
    if (begin != expected) {
      return DataLoss(
          "tensor %s begins at byte %d of the data, and the one before it ends "
          "at %d",
          Quoted(name), begin, expected);
    }
    if (end > data_bytes) {
      return DataLoss(
          "the file is cut short: tensor %s ends at byte %d of the data, which "
          "has only %d",
          Quoted(name), end, data_bytes);
    }
    expected = end;
  }
  if (expected == data_bytes) return absl::OkStatus();
  return DataLoss("its last %d bytes belong to no tensor",
                  data_bytes - expected);
}

}  // namespace

absl::StatusOr<SafetensorsHeader> SafetensorsHeader::Parse(
    std::string_view text, uint64_t data_bytes) {
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) {
    return DataLoss("its header is not a JSON object: it starts with %s",
                    Quoted(text.substr(0, 32)));
  }
  SafetensorsHeader header;
  for (const auto& item : json.items()) {
    if (item.key() == kMetadataKey) {
      TANDEM_ASSIGN_OR_RETURN(header.metadata, ParseMetadata(item.value()));
      continue;
    }
    absl::StatusOr<Entry> entry = ParseEntry(item.value());
    if (!entry.ok()) {
      return Annotate(entry.status(), "tensor " + Quoted(item.key()));
    }
    header.entries[item.key()] = *std::move(entry);
  }
  TANDEM_RETURN_IF_ERROR(CheckTiling(header.entries, data_bytes));
  return header;
}

absl::StatusOr<std::string> SafetensorsHeader::Format() const {
  if (entries.contains(kMetadataKey)) {
    return InvalidArgument("no tensor may be called %s", kMetadataKey);
  }
  Json json = Json::object();
  if (!metadata.empty()) json[kMetadataKey] = metadata;
  for (const auto& [name, entry] : entries) {
    json[name] = {{"dtype", kTypeNames[static_cast<size_t>(*entry.dtype)]},
                  {"shape", entry.shape},
                  {"data_offsets", {entry.begin, entry.end}}};
  }
  std::string text;
  try {
    text = json.dump();
  } catch (const Json::type_error& error) {
    return InvalidArgument("a name or the metadata is not UTF-8: %s",
                           error.what());
  }
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (text.size() <= kMaxBytes) return text;
  return InvalidArgument("its header would have %d bytes, and the limit is %d",
                         text.size(), kMaxBytes);
}

std::string Quoted(std::string_view text) {
  constexpr size_t kMaxShown = 200;
  return absl::StrFormat("\"%s\"%s",
                         absl::CEscape(std::string(text.substr(0, kMaxShown))),
                         text.size() > kMaxShown ? "..." : "");
}

}  // namespace tandem::internal
