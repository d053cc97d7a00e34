#ifndef TANDEM_AUTOGRAD_GENERATOR_H_
#define TANDEM_AUTOGRAD_GENERATOR_H_

#include <atomic>
#include <cstdint>
#include <memory>

namespace tandem::autograd::nn {

// A seeded source of random keys. A random operation takes one key, and derives
// all its numbers from that, so they are the same on any machine.
//
// Give each rank a `stream` of its own. If each step has its own too, a resumed
// run needs no saved state to repeat the numbers; otherwise, save position().
//
// A copyable, thread-safe handle. Copies share the position.
class Generator {
 public:
  // Generators that differ in `seed` or in `stream` give unrelated keys.
  explicit Generator(uint64_t seed, uint64_t stream = 0);

  // Returns the key at position(), and advances that by one. In the second call
  // of a checkpointed function, it instead repeats the key of the first call.
  uint64_t NextKey() const;

  uint64_t position() const { return *position_; }
  void set_position(uint64_t position) const { *position_ = position; }

 private:
  uint64_t seed_;
  std::shared_ptr<std::atomic<uint64_t>> position_;
};

}  // namespace tandem::autograd::nn

#endif  // TANDEM_AUTOGRAD_GENERATOR_H_
