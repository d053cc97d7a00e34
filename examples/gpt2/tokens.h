#ifndef TANDEM_EXAMPLES_GPT2_TOKENS_H_
#define TANDEM_EXAMPLES_GPT2_TOKENS_H_

#include <cstdint>
#include <fstream>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/core/tensor.h"

namespace example {

// A file of token ids, as little-endian uint16 with no header. It is read a
// sequence at a time, so it may be larger than memory.
class TokenFile {
 public:
  // Opens the file, and reads it through to check that every id is less than
  // `vocabulary`.
  static absl::StatusOr<TokenFile> Open(const std::string& path,
                                        int64_t vocabulary);

  int64_t size() const { return size_; }  // In tokens.

  // Returns the file's CRC-32, by which a resumed job knows its data.
  uint32_t checksum() const { return checksum_; }

  // Returns how many sequences the file has. Sequence s is the context + 1 ids
  // from s * context on, so its last id is also the next one's first.
  int64_t CountSequences(int64_t context) const {
    return (size_ - 1) / context;
  }

  // Returns `count` ids from number `first` on.
  absl::StatusOr<std::vector<uint16_t>> Read(int64_t first, int64_t count);

  // Returns `count` sequences from number `first` on, as an int64 tensor of
  // [count, context + 1]. After the last sequence comes the first again.
  absl::StatusOr<tandem::Tensor> ReadSequences(int64_t first, int64_t count,
                                               int64_t context);

 private:
  std::string path_;
  std::ifstream file_;
  int64_t size_ = 0;
  uint32_t checksum_ = 0;
};

}  // namespace example

#endif  // TANDEM_EXAMPLES_GPT2_TOKENS_H_
