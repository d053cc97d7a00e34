// What a backend is asked to do.

#ifndef TANDEM_C10D_OPERATION_H_
#define TANDEM_C10D_OPERATION_H_

#include <climits>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/c10d/fault.h"  // IWYU pragma: export
#include "tandem/c10d/member.h"
#include "tandem/c10d/signature.h"  // IWYU pragma: export

namespace tandem::c10d {

using Bytes = absl::Span<std::byte>;

// Stands for the sender in a receive from whichever rank sends first. It is not
// -1, which `rank - 1` gives by mistake.
inline constexpr int kAnyRank = INT_MIN;

// One send or receive.
struct Transfer {
  // Fails unless a receive fits the message that was matched with it.
  static absl::Status CheckFit(int sender, DType sent_type, size_t sent_bytes,
                               int receiver, DType awaited_type,
                               size_t awaited_bytes);

  bool sends = false;
  int peer = 0;  // A backend replaces kAnyRank with the sender.
  int tag = 0;
  DType dtype = DType::kFloat32;
  Bytes bytes;
  bool done = false;  // For the backend to keep track.
};

// One call, validated and packed into contiguous bytes.
//
// To and From describe every collective alike: the bytes that go to a rank
// arrive in its bytes from here, or are reduced into them. A backend may thus
// treat all kinds in one way, and give special care only to those it likes.
struct Operation {
  OpKind kind() const { return signature.kind; }

  // Each is empty if nothing goes that way. This rank is among the peers; its
  // two are then either the very same bytes, or apart. Those of To are only
  // read.
  Bytes To(int peer) const;
  Bytes From(int peer) const;

  // The one tensor of a broadcast, reduce or allreduce.
  Bytes tensor() const { return output.empty() ? input : output; }

  // As the signature, with what only this rank knows.
  std::string Describe() const;

  // DeadlineExceeded for the ranks that the unfinished transfers wait for.
  absl::Status BlameAwaitedPeers(absl::Span<const Member> members) const;

  Signature signature;
  int rank = 0;
  int ranks = 1;

  // What this rank reads and writes. They are the same bytes in an allreduce,
  // and at the root of a reduce.
  Bytes input;
  Bytes output;

  // For bytes that are divided unevenly: where each rank's part ends.
  std::vector<size_t> input_ends;
  std::vector<size_t> output_ends;

  // Of an operation that is no collective. They progress together.
  std::vector<Transfer> transfers;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_OPERATION_H_
