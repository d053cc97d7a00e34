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

// A key-value table through which processes find each other, like PyTorch's
// c10d::Store. Keys and values are arbitrary bytes.
//
// Each call is atomic, and has taken effect when it returns. Each has its own
// timeout: the one passed to it, or else timeout(). A wait that times out
// returns DeadlineExceeded and leaves the store usable.
//
// Implementations are thread-safe, and a call that waits blocks no other call.
class Store {
 public:
  virtual ~Store() = default;

  // Returns the timeout for calls that are given none.
  virtual absl::Duration timeout() const = 0;

  // Sets `key` to `value`, and creates the key if it is missing.
  virtual absl::Status Set(std::string_view key, std::string_view value) = 0;

  // Blocks until `key` exists, and returns its value.
  virtual absl::StatusOr<std::string> Get(std::string_view key,
                                          absl::Duration timeout) = 0;
  absl::StatusOr<std::string> Get(std::string_view key) {
    return Get(key, timeout());
  }

  // Adds `amount` to the counter at `key`, and returns the new total. The
  // counter is stored as decimal text, and a missing key counts as 0.
  virtual absl::StatusOr<int64_t> Add(std::string_view key, int64_t amount) = 0;

  // Appends `value` to the value of `key`, and creates the key if it is
  // missing.
  virtual absl::Status Append(std::string_view key, std::string_view value) = 0;

  // Sets `key` to `desired` if it holds `expected`, or if it is missing and
  // `expected` is empty. Returns the key's value afterwards, or `expected` if
  // the key is still missing. To learn which of several callers won, give each
  // a different `desired`.
  virtual absl::StatusOr<std::string> CompareSet(std::string_view key,
                                                 std::string_view expected,
                                                 std::string_view desired) = 0;

  // Returns whether all of `keys` exist. Does not wait for them.
  virtual absl::StatusOr<bool> Check(absl::Span<const std::string> keys) = 0;

  // Blocks until each of `keys` has existed at some time during the call. They
  // need not all exist at once. With no keys, it checks that the store answers.
  virtual absl::Status Wait(absl::Span<const std::string> keys,
                            absl::Duration timeout) = 0;

  // Deletes `key`, and returns whether it existed.
  virtual absl::StatusOr<bool> Delete(std::string_view key) = 0;

  // Returns all keys, in no particular order. Queues are not included.
  virtual absl::StatusOr<std::vector<std::string>> ListKeys() = 0;

  // Returns the number of keys. Queues are not included.
  virtual absl::StatusOr<int64_t> NumKeys() = 0;

  // Sets each of `keys` to the element of `values` at the same index.
  virtual absl::Status MultiSet(absl::Span<const std::string> keys,
                                absl::Span<const std::string> values) = 0;

  // Blocks until all of `keys` exist at once, and returns their values in the
  // same order.
  virtual absl::StatusOr<std::vector<std::string>> MultiGet(
      absl::Span<const std::string> keys, absl::Duration timeout) = 0;

  // Adds `value` to the end of the queue `name`. A queue is separate from any
  // key of the same name, but one that is not empty satisfies Check and Wait.
  virtual absl::Status QueuePush(std::string_view name,
                                 std::string_view value) = 0;

  // Blocks until the queue `name` is not empty, then removes and returns its
  // oldest value.
  virtual absl::StatusOr<std::string> QueuePop(std::string_view name,
                                               absl::Duration timeout) = 0;

  // Returns the number of values in the queue `name`; 0 if it was never used.
  virtual absl::StatusOr<int64_t> QueueLength(std::string_view name) = 0;

  // Adds 1 to the counter at `key`, and blocks until it has reached `size`. A
  // call that times out still counts as arrived, so use each key for only one
  // barrier.
  virtual absl::Status Barrier(std::string_view key, int64_t size,
                               absl::Duration timeout) = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_STORE_H_
