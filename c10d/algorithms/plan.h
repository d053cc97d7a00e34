// A Plan is one rank's part in one collective, as a list of steps. It is plain
// data: Planner makes it, and net::Executor carries it out.

#ifndef TANDEM_C10D_ALGORITHMS_PLAN_H_
#define TANDEM_C10D_ALGORITHMS_PLAN_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tandem/core/kernels/cpu/partial_reduction.h"

namespace tandem::c10d::algorithms {

// The largest header, and the most payload that travels in one message with it.
inline constexpr size_t kMaxHeaderBytes = 64;
inline constexpr size_t kMaxHeaderPayloadBytes = size_t{8} << 10;

// A range of bytes in one of the buffers that a plan uses.
struct Region {
  // The buffers are the operation's input and output, and then scratch memory.
  static constexpr int kInput = 0;
  static constexpr int kOutput = 1;
  static constexpr int kFirstScratch = 2;

  // Returns the `length` bytes that start `start` bytes into this region.
  Region Part(size_t start, size_t length) const {
    return {buffer, offset + start, length};
  }

  bool operator==(const Region&) const = default;

  int buffer = kInput;
  size_t offset = 0;
  size_t bytes = 0;
};

// The steps run in order, and only kAwait and the two kinds that check a header
// block. Messages between two ranks match in the order of their steps. A plan
// has ended when all its messages are complete.
//
// The steps up to kConclude include the agreement, in which the ranks compare
// their signatures. Its messages, the headers, go between the same ranks in the
// same order whatever the operation, so ranks that disagree still meet. A
// header sums up all the headers that its sender has checked.
struct Step {
  enum class Kind : uint8_t {
    // Posts a message of `region` to `peer`, or from it.
    kSend,
    kReceive,
    // Waits until the message of step number `awaited` is complete.
    kAwait,
    // Copies the only operand to `region`.
    kCopy,
    // Reduces the operands, in their order, into `region`.
    kReduce,

    // The remaining kinds make up the agreement.

    // Posts a header to `peer`, with `region` as its payload.
    kSendHeader,
    // Posts the receive of a header from `peer`.
    kReceiveHeader,
    // Waits for the header of step number `awaited`, adds it to what this rank
    // knows, and copies its payload to `region`.
    kMergeHeader,
    // Does the same for a header that already sums up all ranks, this one too.
    kAdoptHeader,
    // Ends the agreement, and with it the plan if the ranks disagree.
    kConclude,
  };

  bool is_of_agreement() const { return kind >= Kind::kSendHeader; }

  Kind kind;
  // For kReduce: whether the operands and the result are partial results, and
  // not elements.
  kernels::ReductionStage stage = {};
  int peer = 0;
  uint32_t awaited = 0;
  // The operands are those of the plan from `first_operand` on.
  uint32_t first_operand = 0;
  uint32_t num_operands = 0;
  Region region;
};

struct Plan {
  std::vector<Step> steps;
  std::vector<Region> operands;
  // The size of each scratch buffer.
  std::vector<size_t> scratch_bytes;

  // Whether the partial results of an average have room for any sum.
  bool has_wide_sums = false;
  // Whether the plan is wrong if a sum might overflow. The ranks find that out
  // in the agreement, and go on with Planner::PlanAfterAgreement if so.
  bool assumes_no_overflow = false;
};

}  // namespace tandem::c10d::algorithms

#endif  // TANDEM_C10D_ALGORITHMS_PLAN_H_
