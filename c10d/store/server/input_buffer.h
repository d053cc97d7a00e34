#ifndef TANDEM_C10D_STORE_SERVER_INPUT_BUFFER_H_
#define TANDEM_C10D_STORE_SERVER_INPUT_BUFFER_H_

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "tandem/core/status.h"

namespace tandem::c10d {

// The bytes that a connection has received and not yet handled. They take at
// most an eighth more memory than their size. A std::string would need twice
// the size to grow, whereas realloc moves a large block's pages without a copy.
//
// Thread-compatible.
class InputBuffer {
 public:
  InputBuffer() = default;
  InputBuffer(const InputBuffer&) = delete;
  InputBuffer& operator=(const InputBuffer&) = delete;
  ~InputBuffer() { Clear(); }

  std::string_view view() const { return {data_, size_}; }
  size_t size() const { return size_; }

  absl::Status Append(std::string_view bytes) {
    if (bytes.empty()) return absl::OkStatus();
    const size_t size = size_ + bytes.size();
    if (size > capacity_ && !Reallocate(size + size / 8)) {
      return ResourceExhausted("no memory for %d bytes of request", size);
    }
    std::memcpy(data_ + size_, bytes.data(), bytes.size());
    size_ = size;
    return absl::OkStatus();
  }

  // Removes the first `count` bytes, and frees their memory.
  void RemovePrefix(size_t count) {
    if (count == 0) return;
    if (count == size_) return Clear();
    size_ -= count;
    std::memmove(data_, data_ + count, size_);
    Reallocate(size_);
  }

  void Clear() {
    std::free(std::exchange(data_, nullptr));
    size_ = capacity_ = 0;
  }

 private:
  // Returns false, and changes nothing, if there is no memory.
  bool Reallocate(size_t capacity) {
    void* const data = std::realloc(data_, capacity);
    if (data == nullptr) return false;
    data_ = static_cast<char*>(data);
    capacity_ = capacity;
    return true;
  }

  char* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_SERVER_INPUT_BUFFER_H_
