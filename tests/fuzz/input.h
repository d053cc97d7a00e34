// What every fuzzer shares: libFuzzer's entry point, and a reader for its
// input. A fuzzer includes this header in exactly one file, and defines Fuzz.

#ifndef TANDEM_TESTS_FUZZ_INPUT_H_
#define TANDEM_TESTS_FUZZ_INPUT_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

namespace tandem::fuzz {

// Hands out the bytes that the fuzzing engine generated, from the front.
// Running out of bytes is never an error.
class Input {
 public:
  explicit Input(std::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }

  // Removes and returns the next `count` bytes, or all that remain if there are
  // fewer.
  std::string_view Take(size_t count = SIZE_MAX) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // Removes the next sizeof(T) bytes, and returns them as a T. Bytes beyond the
  // end of the input read as zeros.
  template <typename T = uint8_t>
  T Next() {
    T value = {};
    Take(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }

  // Removes and returns a piece of up to 256 bytes, as a socket might deliver a
  // stream. The input's next byte chooses the length.
  std::string_view TakeSome() { return Take(Next() + 1); }

 private:
  std::string_view rest_;
};

// Aborts unless `holds`, so that the engine reports the input as a crash.
inline void Require(bool holds) {
  if (!holds) std::abort();
}

// Runs the code under test on one input. Each fuzzer defines this function.
void Fuzz(Input input);

}  // namespace tandem::fuzz

// NOLINTNEXTLINE(misc-definitions-in-headers): one file of each program has it.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tandem::fuzz::Fuzz(
      tandem::fuzz::Input({reinterpret_cast<const char*>(data), size}));
  return 0;
}

#endif  // TANDEM_TESTS_FUZZ_INPUT_H_
