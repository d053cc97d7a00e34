#ifndef TANDEM_C10D_STORE_SERVER_TRANSIT_ALLOWANCE_H_
#define TANDEM_C10D_STORE_SERVER_TRANSIT_ALLOWANCE_H_

#include <cstddef>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d {

// Shares out the memory that a store server may use for its connections'
// requests, replies and waits. A connection asks before it allocates, so the
// total never exceeds the limit.
//
// When a connection asks for more than is left, others are evicted to make
// room: first those that have stalled, then the rest, and in each class the
// largest first. Clients that never read therefore cannot lock out those that
// do. The asking connection has a place in that order too, at half its size, so
// that it beats others of about the same size. If its turn would come, it is
// refused and no other is evicted.
//
// Thread-compatible.
class TransitAllowance {
 public:
  // The bytes that each holder may have without a charge. Ordinary calls stay
  // within them, and so are never evicted or refused.
  static constexpr size_t kUnchargedBytes = size_t{128} << 10;

  // The allowance's state for one connection.
  class Holder {
   public:
    virtual ~Holder() = default;

    // Called when the holder's charge has been taken away. It must free its
    // memory before it returns, and may call Release but not Charge.
    virtual void Evict(const absl::Status& reason) = 0;

   private:
    friend class TransitAllowance;

    size_t charge_ = 0;
    Deadline stalls_at_ = Deadline::Never();
  };

  // A holder has stalled once it has not called Charge for `stall_time`.
  TransitAllowance(size_t max_bytes, absl::Duration stall_time)
      : max_bytes_(max_bytes), stall_time_(stall_time) {}

  // Records that `holder` is active, and holds or is about to hold `bytes` in
  // all. Returns ResourceExhausted, and releases the holder, if it may not.
  absl::Status Charge(Holder& holder, size_t bytes);

  // Drops the holder's charge. Must be called before a holder is destroyed.
  void Release(Holder& holder);

 private:
  // Evicts holders until `charge` more bytes fit, and returns true; or evicts
  // none and returns false.
  bool EvictToFit(size_t charge);

  absl::Status Exceeded() const;

  const size_t max_bytes_;
  const absl::Duration stall_time_;
  // The holders that have a charge, and the sum of their charges.
  absl::flat_hash_set<Holder*> holders_;
  size_t charged_bytes_ = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_SERVER_TRANSIT_ALLOWANCE_H_
