#include "tandem/c10d/rpc/wire/tally.h"

#include <cstddef>

namespace tandem::c10d::rpc::internal {

Tally::Tally(int size) : bytes_((size + 7) / 8, '\0') {
  for (int unused = size; unused % 8 != 0; ++unused) Add(unused);
}

void Tally::Add(int rank) {
  bytes_[rank / 8] = static_cast<char>(bytes_[rank / 8] | (1 << (rank % 8)));
}

bool Tally::Contains(int rank) const {
  return (bytes_[rank / 8] & (1 << (rank % 8))) != 0;
}

bool Tally::IsComplete() const {
  return bytes_.find_first_not_of('\xFF') == std::string::npos;
}

bool Tally::Merge(std::string_view bytes) {
  if (bytes.size() != bytes_.size()) return false;
  bool has_grown = false;
  for (size_t i = 0; i < bytes.size(); ++i) {
    const auto merged = static_cast<char>(bytes_[i] | bytes[i]);
    has_grown |= merged != bytes_[i];
    bytes_[i] = merged;
  }
  return has_grown;
}

}  // namespace tandem::c10d::rpc::internal
