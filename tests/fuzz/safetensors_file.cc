// Fuzzes SafetensorsFile. Random bytes are seldom JSON, so the input is a list
// of edits to a valid header.

#include <sys/mman.h>

#include <array>
#include <string>

#include "tandem/core/os/fd.h"
#include "tandem/core/safetensors.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {
namespace {

constexpr std::string_view kHeader =
    R"({"__metadata__":{"k":"v"},"a":{"dtype":"F16","shape":[2,3],"data_offsets":[0,12]},)"
    R"("b":{"dtype":"BOOL","shape":[],"data_offsets":[12,13]},)"
    R"("c":{"dtype":"I64","shape":[0,1],"data_offsets":[13,13]}})";

// What an edit may insert besides its own bytes: numbers at the edges of the
// types.
constexpr std::array<std::string_view, 8> kInsertions = {"0,",
                                                         "-",
                                                         "4294967296",
                                                         "2305843009213693952,",
                                                         "9223372036854775807",
                                                         "18446744073709551615",
                                                         "1e99",
                                                         "null"};

}  // namespace

// The first two bytes change the size of the data, and the size that the file
// claims for its header. A file that opens must then be read in full.
void Fuzz(Input input) {
  const size_t data_bytes = input.Next() ^ 13;
  const uint8_t size_change = input.Next();
  std::string header(kHeader);
  while (!input.empty()) {
    const size_t place = input.Next() % (header.size() + 1);
    const uint8_t edit = input.Next();
    header.replace(
        place, edit % 4,
        edit < 128 ? input.Take(edit / 32) : kInsertions[edit / 16 % 8]);
  }
  const uint64_t size =
      header.size() + (size_change < 224 ? 0 : size_change - 240);
  const Fd fd(memfd_create("fuzzed", 0));
  Require(WriteAll(fd.get(), std::string(reinterpret_cast<const char*>(&size),
                                         sizeof(size)) +
                                 header + std::string(data_bytes, '\x7F'))
              .ok());
  const auto file =
      SafetensorsFile::Open("/proc/self/fd/" + std::to_string(fd.get()));
  if (!file.ok()) return Require(absl::IsDataLoss(file.status()));
  for (const auto& [name, entry] : file->entries()) {
    const absl::StatusOr<Tensor> tensor = file->Read(name);
    Require(entry.dtype
                ? tensor.ok() && tensor->nbytes() == entry.end - entry.begin
                : absl::IsUnimplemented(tensor.status()));
  }
}

}  // namespace tandem::fuzz
