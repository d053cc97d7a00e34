#ifndef TANDEM_C10D_RPC_WIRE_TALLY_H_
#define TANDEM_C10D_RPC_WIRE_TALLY_H_

#include <string>
#include <string_view>

namespace tandem::c10d::rpc::internal {

// The set of workers that have made some report, with one bit for each. Merging
// the same tally twice changes nothing, so tallies may reach a worker by any
// number of paths.
//
// Thread-compatible.
class Tally {
 public:
  // Creates an empty tally for a job of `size` workers.
  explicit Tally(int size);

  void Add(int rank);
  bool Contains(int rank) const;
  bool IsComplete() const;

  // Returns the tally as it is sent.
  const std::string& bytes() const { return bytes_; }

  // Adds the workers in another tally's `bytes`, and returns whether any was
  // new. Bytes of the wrong length add nobody.
  bool Merge(std::string_view bytes);

 private:
  std::string bytes_;  // The bits beyond the last rank are set.
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_WIRE_TALLY_H_
