#ifndef TANDEM_C10D_STORE_STORE_H_
#define TANDEM_C10D_STORE_STORE_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"

namespace tandem::c10d {

// A table of keys and values through which processes find each other.
//
// Each call is atomic, has taken effect when it returns, and has a deadline of
// its own: the one given, or timeout(). A wait that runs out leaves the store
// usable.
//
// Implementations are thread-safe, and a call that waits holds up no other.
class Store {
 public:
  virtual ~Store() = default;

  virtual absl::Duration timeout() const = 0;

  virtual absl::Status Set(std::string_view key, std::string_view value) = 0;

  // Waits for the key.
  virtual absl::StatusOr<std::string> Get(std::string_view key,
                                          absl::Duration timeout) = 0;
  absl::StatusOr<std::string> Get(std::string_view key) {
    return Get(key, timeout());
  }

  // Adds to a counter, kept as decimal text, and returns the total. A missing
  // key counts as 0.
  virtual absl::StatusOr<int64_t> Add(std::string_view key, int64_t amount) = 0;

  // Creates the key if it is missing.
  virtual absl::Status Append(std::string_view key, std::string_view value) = 0;

  // Stores `desired` if the key holds `expected`, or is missing and `expected`
  // is empty. Returns what the key then holds; or `expected`, if it is missing
  // still. Use a `desired` that no one else does to learn who won.
  virtual absl::StatusOr<std::string> CompareSet(std::string_view key,
                                                 std::string_view expected,
                                                 std::string_view desired) = 0;

  // Whether all the keys are there now.
  virtual absl::StatusOr<bool> Check(absl::Span<const std::string> keys) = 0;

  // Waits until each of the keys has been there.
  virtual absl::Status Wait(absl::Span<const std::string> keys,
                            absl::Duration timeout) = 0;

  // Returns whether the key was there.
  virtual absl::StatusOr<bool> Delete(std::string_view key) = 0;

  // In no particular order.
  virtual absl::StatusOr<std::vector<std::string>> ListKeys() = 0;
  virtual absl::StatusOr<int64_t> NumKeys() = 0;

  // Sets each key to the value at its index.
  virtual absl::Status MultiSet(absl::Span<const std::string> keys,
                                absl::Span<const std::string> values) = 0;

  // Waits until all the keys are there at once.
  virtual absl::StatusOr<std::vector<std::string>> MultiGet(
      absl::Span<const std::string> keys, absl::Duration timeout) = 0;

  // Queues have names of their own, apart from the keys, but one that is not
  // empty satisfies Check and Wait. QueuePop waits for the oldest value.
  virtual absl::Status QueuePush(std::string_view name,
                                 std::string_view value) = 0;
  virtual absl::StatusOr<std::string> QueuePop(std::string_view name,
                                               absl::Duration timeout) = 0;
  virtual absl::StatusOr<int64_t> QueueLength(std::string_view name) = 0;

  // Adds 1 to the counter, and waits until it has reached `size`. A call that
  // times out has still arrived, so use each key for one barrier.
  virtual absl::Status Barrier(std::string_view key, int64_t size,
                               absl::Duration timeout) = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_STORE_H_
