#ifndef TANDEM_TESTS_FUZZ_INPUT_H_
#define TANDEM_TESTS_FUZZ_INPUT_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

namespace tandem::fuzz {

// The fuzzer's bytes, taken from the front. Past their end come zeros.
class Input {
 public:
  explicit Input(std::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }

  std::string_view Take(size_t count = SIZE_MAX) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  template <typename T = uint8_t>
  T Next() {
    T value = {};
    Take(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }

  // As a socket might deliver them: a few at a time.
  std::string_view TakeSome() { return Take(Next() + 1); }

 private:
  std::string_view rest_;
};

inline void Require(bool holds) {
  if (!holds) std::abort();
}

// Each fuzzer defines it.
void Fuzz(Input input);

}  // namespace tandem::fuzz

// NOLINTNEXTLINE(misc-definitions-in-headers): one file of each program has it.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tandem::fuzz::Fuzz(
      tandem::fuzz::Input({reinterpret_cast<const char*>(data), size}));
  return 0;
}

#endif  // TANDEM_TESTS_FUZZ_INPUT_H_
