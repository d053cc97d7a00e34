#include "tandem/examples/gpt2/tokens.h"

#include <zlib.h>

#include <algorithm>
#include <filesystem>

#include "tandem/core/status.h"

namespace example {

using tandem::Tensor;

absl::StatusOr<TokenFile> TokenFile::Open(const std::string& path,
                                          int64_t vocabulary) {
  std::error_code error;
  const uintmax_t bytes = std::filesystem::file_size(path, error);
  if (error) {
    return tandem::SystemError("cannot read the tokens " + path, error.value());
  }
  constexpr char kAdvice[] =
      "examples/gpt2/prepare.py turns a text into tokens";
  if (bytes % sizeof(uint16_t) != 0) {
    return tandem::InvalidArgument(
        "%s has an odd number of bytes, %d, and so is not uint16 ids; %s", path,
        bytes, kAdvice);
  }
  TokenFile tokens;
  tokens.path_ = path;
  tokens.size_ = bytes / sizeof(uint16_t);
  tokens.file_.open(path, std::ios::binary);
  if (!tokens.file_) {
    return tandem::SystemError("cannot read the tokens " + path);
  }
  constexpr int64_t kPiece = 1 << 16;
  for (int64_t first = 0; first < tokens.size_; first += kPiece) {
    TANDEM_ASSIGN_OR_RETURN(
        const std::vector<uint16_t> ids,
        tokens.Read(first, std::min(kPiece, tokens.size_ - first)));
    const auto wrong =
        std::ranges::find_if(ids, [&](int id) { return id >= vocabulary; });
    if (wrong != ids.end()) {
      return tandem::InvalidArgument(
          "token %d of %s is %d, and the model has only %d; %s",
          first + (wrong - ids.begin()), path, *wrong, vocabulary, kAdvice);
    }
    tokens.checksum_ =
        crc32(tokens.checksum_, reinterpret_cast<const Bytef*>(ids.data()),
              ids.size() * sizeof(uint16_t));
  }
  return tokens;
}

absl::StatusOr<std::vector<uint16_t>> TokenFile::Read(int64_t first,
                                                      int64_t count) {
  std::vector<uint16_t> ids(count);
  file_.seekg(first * sizeof(uint16_t));
  if (file_.read(reinterpret_cast<char*>(ids.data()),
                 count * sizeof(uint16_t))) {
    return ids;
  }
  return tandem::DataLoss("cannot read %d tokens from number %d on in %s",
                          count, first, path_);
}

absl::StatusOr<Tensor> TokenFile::ReadSequences(int64_t first, int64_t count,
                                                int64_t context) {
  TANDEM_ASSIGN_OR_RETURN(
      Tensor sequences,
      Tensor::Empty({count, context + 1}, tandem::DType::kInt64));
  for (int64_t i = 0; i < count; ++i) {
    TANDEM_ASSIGN_OR_RETURN(
        const std::vector<uint16_t> ids,
        Read((first + i) % CountSequences(context) * context, context + 1));
    std::ranges::copy(ids, sequences.data<int64_t>() + i * (context + 1));
  }
  return sequences;
}

}  // namespace example
