// Operation and Transfer: how the front end describes a call to its backend.
// backend.h says when a backend is given one, and for how long.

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
#include "tandem/core/device.h"

namespace tandem::c10d {

// Contiguous bytes that an operation reads or writes. For a device backend they
// are device memory.
using Bytes = absl::Span<std::byte>;

// The peer of a receive that accepts a message from whichever rank sends first.
// It is not -1, because `rank - 1` gives that by mistake on rank 0.
inline constexpr int kAnyRank = INT_MIN;

// One send or receive. A receive matches the oldest message from its peer that
// has its tag.
struct Transfer {
  // Returns FailedPrecondition, blaming both ranks, unless a message has the
  // element type and size of the receive that it was matched with.
  static absl::Status CheckFit(int sender, DType sent_type, size_t sent_bytes,
                               int receiver, DType awaited_type,
                               size_t awaited_bytes);

  bool sends = false;  // True for a send, false for a receive.

  // The other rank, which is never this one. If it is kAnyRank, the backend
  // must replace it with the sender before the operation is done.
  int peer = 0;

  int tag = 0;  // Never negative.
  DType dtype = DType::kFloat32;
  Bytes bytes;  // The elements to send, or the room for them. May be empty.

  // Set by the backend when the transfer has finished. The front end does not
  // read it, but Operation::BlameAwaitedPeers does.
  bool done = false;
};

// One call on a ProcessGroup, validated and packed into contiguous bytes. It is
// either a collective, or a list of transfers. The front end owns it; a backend
// changes only the bytes that it is to write, and a Transfer's `peer` and
// `done`.
//
// To and From describe every collective in the same way: the bytes To(b) of
// rank a arrive in the bytes From(a) of rank b or, if Reduces(kind()), are
// reduced into them. A backend may thus implement all kinds with one algorithm,
// and specialise only those that it wants to make fast.
//
//   kind            To(p)                         From(p)
//   Broadcast       input, at the root, if p is   output, if p is the root
//                   another rank
//   AllReduce       input                         output
//   Reduce          input, if p is the root       output, at the root
//   AllGather       input                         part p of output
//   Gather          input, if p is the root       part p of output, at the root
//   Scatter         part p of input, at the root  output, if p is the root
//   ReduceScatter   part p of input               output
//   AllToAll        part p of input               part p of output
//
// Barriers and refused calls have no bytes, and only compare signatures. A
// reduction must give the same bits on every rank that gets the result.
struct Operation {
  OpKind kind() const { return signature.kind; }
  bool is_captured() const { return !capture_stream.is_cpu(); }

  // To returns the bytes that this rank sends to `peer`, which the backend must
  // only read. From returns the bytes that it receives from `peer`. Each is
  // empty if nothing goes that way.
  //
  // `peer` may be this rank, whose own part the backend must also copy or
  // reduce. To(rank) and From(rank) are either the very same bytes, or do not
  // overlap.
  Bytes To(int peer) const;
  Bytes From(int peer) const;

  // Returns the bytes of the one tensor of a broadcast, reduce or allreduce.
  Bytes tensor() const { return output.empty() ? input : output; }

  // Returns Signature::Describe(), followed by what only this rank knows: the
  // peer and tag of a send or receive, or the counts of uneven parts.
  std::string Describe() const;

  // Returns a DeadlineExceeded error that names the peer and tag of each
  // transfer that is not `done`. `members` is indexed by rank. It suits
  // Backend::BlameStragglers for an operation that is not a collective.
  absl::Status BlameAwaitedPeers(absl::Span<const Member> members) const;

  Signature signature;  // The kind, element type, count, root and reduction.
  int rank = 0;         // This process's rank.
  int ranks = 1;        // The size of the group.

  // What this rank reads and writes in a collective. They are the same bytes in
  // an allreduce, and at the root of a reduce. Either is empty on a rank that
  // does not use it, as `output` is at the root of a broadcast.
  Bytes input;
  Bytes output;

  // The offset in bytes at which each rank's part of `input` or `output` ends,
  // if the caller gave counts. Otherwise they are empty, and the parts are
  // equal.
  std::vector<size_t> input_ends;
  std::vector<size_t> output_ends;

  // The sends and receives of an operation that is not a collective. They must
  // progress together: the backend may not wait for one before it starts the
  // next. The operation is done when all are.
  std::vector<Transfer> transfers;

  // The caller's stream if that is capturing a graph, and otherwise the CPU's.
  // See Backend::CanCapture.
  Stream capture_stream;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_OPERATION_H_
