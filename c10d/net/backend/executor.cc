#include "tandem/c10d/net/backend/executor.h"

#include <algorithm>
#include <cstring>

#include "tandem/core/kernels/cpu/partial_reduction.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::c10d::net {
namespace {

using algorithms::kMaxHeaderPayloadBytes;
using algorithms::Plan;
using algorithms::Region;
using algorithms::Step;
using Kind = Step::Kind;

// Every header starts a cache line.
constexpr size_t kHeaderAlignment = 64;

// Returns the room for the payload of the header that `step` sends or receives.
// A receive must take whatever a rank that disagrees may send.
size_t PayloadRoom(const Step& step) {
  return step.kind == Kind::kSendHeader ? step.region.bytes
                                        : kMaxHeaderPayloadBytes;
}

// Returns whether two ranks with these signatures may agree. The counts of an
// uneven all-to-all are checked by their sum instead.
bool MayAgree(Signature a, const Signature& b) {
  if (!a.is_shared()) a.count = b.count;
  return a == b;
}

Bytes AsBytes(Signature* first, size_t count) {
  return {reinterpret_cast<std::byte*>(first), count * sizeof(Signature)};
}

// Returns the error for `signatures`, among which a rank has found a
// difference.
absl::Status DescribeDisagreement(absl::Span<const Signature> signatures) {
  TANDEM_RETURN_IF_ERROR(CheckAgreement(signatures));
  return DataLoss("a rank reported a disagreement, and there is none");
}

}  // namespace

void Executor::Begin(const Operation& operation) {
  const Signature& signature = operation.signature;
  operation_ = &operation;
  has_concluded_ = false;
  const Plan& plan = planner_.PlanCollective(operation);
  const bool may_overflow =
      plan.assumes_no_overflow &&
      kernels::SumMayOverflow(signature.dtype(), operation.input,
                              operation.ranks);
  known_ = {.signature = signature,
            .digest_sum = signature.is_shared() ? 0 : signature.count,
            .may_overflow = static_cast<uint16_t>(may_overflow)};
  begin_status_ = Load(plan, operation);
}

absl::Status Executor::Load(const Plan& plan, const Operation& operation) {
  plan_ = &plan;
  next_step_ = 0;
  first_incomplete_ = 0;
  messages_.assign(plan.steps.size(), {.done = true});

  size_t bytes = 0;
  for (const size_t buffer : plan.scratch_bytes) bytes += buffer;
  for (const Step& step : plan.steps) {
    if (step.kind == Kind::kSendHeader || step.kind == Kind::kReceiveHeader) {
      bytes += RoundUp(sizeof(Header) + PayloadRoom(step), kHeaderAlignment);
    }
  }
  if (scratch_.size() < bytes) {
    scratch_ = Storage();
    TANDEM_ASSIGN_OR_RETURN(scratch_, Allocator().Allocate(bytes));
  }
  buffers_ = {operation.input.data(), operation.output.data()};
  next_header_ = static_cast<std::byte*>(scratch_.data());
  for (const size_t buffer : plan.scratch_bytes) {
    buffers_.push_back(next_header_);
    next_header_ += buffer;
  }
  return absl::OkStatus();
}

absl::StatusOr<Progress> Executor::Advance() {
  TANDEM_RETURN_IF_ERROR(begin_status_);
  TANDEM_ASSIGN_OR_RETURN(bool moved, RunSteps());
  if (!AreMessagesComplete()) {
    TANDEM_ASSIGN_OR_RETURN(const bool polled,
                            transport_.Poll(Channel::kCollectives));
    if (polled) TANDEM_RETURN_IF_ERROR(RunSteps().status());
    moved |= polled;
  }
  if (next_step_ < plan_->steps.size() || !AreMessagesComplete()) {
    return moved ? Progress::kMoved : Progress::kStalled;
  }
  if (!gathering_) return Progress::kDone;
  if (operation_->rank == 0) return DescribeDisagreement(signatures_);
  // The other ranks wait for rank 0's error to reach them.
  return Progress::kStalled;
}

absl::StatusOr<bool> Executor::RunSteps() {
  bool moved = false;
  while (next_step_ < plan_->steps.size()) {
    const Step& step = plan_->steps[next_step_];
    TANDEM_ASSIGN_OR_RETURN(const bool has_run, Run(step));
    if (!has_run) break;
    moved = true;
  }
  return moved;
}

absl::StatusOr<bool> Executor::Run(const Step& step) {
  if (known_.has_mismatch != 0 && !has_concluded_ && !step.is_of_agreement()) {
    ++next_step_;
    return true;
  }
  switch (step.kind) {
    case Kind::kSend:
    case Kind::kReceive:
      Post(step, step.kind == Kind::kSend, BytesOf(step.region));
      break;
    case Kind::kAwait:
      if (!messages_[step.awaited].done) return false;
      break;
    case Kind::kCopy: {
      // In a collective that works in place, the two are the same bytes.
      const Bytes from = BytesOf(plan_->operands[step.first_operand]);
      const Bytes to = BytesOf(step.region);
      if (from.data() != to.data()) std::ranges::copy(from, to.begin());
      break;
    }
    case Kind::kReduce:
      Reduce(step);
      break;
    case Kind::kSendHeader:
    case Kind::kReceiveHeader:
      PostHeader(step);
      break;
    case Kind::kMergeHeader:
    case Kind::kAdoptHeader:
      if (!messages_[step.awaited].done) return false;
      TANDEM_RETURN_IF_ERROR(CheckHeader(step));
      break;
    case Kind::kConclude:
      return Conclude();
  }
  ++next_step_;
  return true;
}

void Executor::Post(const Step& step, bool sends, Bytes bytes) {
  Message& message = messages_[next_step_];
  message = {step.peer, Channel::kCollectives, sends, bytes};
  transport_.Post(message);
}

void Executor::PostHeader(const Step& step) {
  Bytes bytes(next_header_, sizeof(Header) + PayloadRoom(step));
  next_header_ += RoundUp(bytes.size(), kHeaderAlignment);
  const bool sends = step.kind == Kind::kSendHeader;
  if (sends) {
    const Bytes payload =
        known_.has_mismatch != 0 ? Bytes() : BytesOf(step.region);
    known_.payload_bytes = static_cast<uint32_t>(payload.size());
    std::memcpy(bytes.data(), &known_, sizeof(Header));
    std::ranges::copy(payload, bytes.begin() + sizeof(Header));
    bytes = bytes.first(sizeof(Header) + payload.size());
  }
  Post(step, sends, bytes);
}

absl::Status Executor::CheckHeader(const Step& step) {
  const Message& message = messages_[step.awaited];
  Header header;
  std::memcpy(&header, message.bytes.data(), sizeof(header));
  known_.has_mismatch |= header.has_mismatch;
  known_.may_overflow |= header.may_overflow;
  if (!MayAgree(header.signature, known_.signature)) known_.has_mismatch = 1;
  known_.digest_sum = step.kind == Kind::kAdoptHeader
                          ? header.digest_sum
                          : known_.digest_sum + header.digest_sum;
  if (known_.has_mismatch != 0) return absl::OkStatus();
  if (header.payload_bytes != step.region.bytes) {
    return Blame(
        DataLoss("rank %d sent %d bytes with its header, not %d", message.peer,
                 header.payload_bytes, step.region.bytes),
        {message.peer});
  }
  std::copy_n(message.bytes.begin() + sizeof(header), step.region.bytes,
              BytesOf(step.region).begin());
  return absl::OkStatus();
}

void Executor::Reduce(const Step& step) {
  operands_.clear();
  for (const Region& operand :
       absl::MakeSpan(plan_->operands)
           .subspan(step.first_operand, step.num_operands)) {
    operands_.push_back(BytesOf(operand).data());
  }
  const Signature& signature = operation_->signature;
  kernels::ReduceStage({signature.dtype(), signature.op(), operation_->ranks,
                        plan_->has_wide_sums},
                       step.stage, operands_, BytesOf(step.region));
}

absl::StatusOr<bool> Executor::Conclude() {
  const bool agrees = known_.has_mismatch == 0 && known_.digest_sum == 0;
  if (agrees && (known_.may_overflow == 0 || !plan_->assumes_no_overflow)) {
    has_concluded_ = true;
    ++next_step_;
    return true;
  }
  if (planner_.topology().levels() == 1) {
    signatures_.assign(operation_->ranks, known_.signature);
    // One level has no partial sums, so the ranks disagree. Every rank's header
    // came straight here, and the links may be blocked by data that nobody will
    // receive.
    for (size_t i = 0; i < next_step_; ++i) {
      if (plan_->steps[i].kind != Kind::kReceiveHeader) continue;
      std::memcpy(&signatures_[messages_[i].peer], messages_[i].bytes.data(),
                  sizeof(Signature));
    }
    return DescribeDisagreement(signatures_);
  }

  // Another plan follows, which takes over the memory of the headers.
  if (!AreMessagesComplete()) return false;
  has_concluded_ = true;
  if (!agrees) {
    signatures_.resize(operation_->rank == 0 ? operation_->ranks : 0);
    gathering_ = Operation{
        .signature = {.count = sizeof(Signature),
                      .kind = OpKind::kGather,
                      .dtype_code = static_cast<uint8_t>(DType::kUInt8)},
        .rank = operation_->rank,
        .ranks = operation_->ranks,
        .input = AsBytes(&known_.signature, 1),
        .output = AsBytes(signatures_.data(), signatures_.size())};
  }
  const Operation& next = agrees ? *operation_ : *gathering_;
  TANDEM_RETURN_IF_ERROR(Load(planner_.PlanAfterAgreement(next), next));
  return true;
}

bool Executor::AreMessagesComplete() {
  while (first_incomplete_ < next_step_ && messages_[first_incomplete_].done) {
    ++first_incomplete_;
  }
  return first_incomplete_ == next_step_;
}

std::vector<const Message*> Executor::PendingMessages() const {
  std::vector<const Message*> pending;
  for (size_t i = first_incomplete_; i < next_step_; ++i) {
    if (!messages_[i].done) pending.push_back(&messages_[i]);
  }
  return pending;
}

}  // namespace tandem::c10d::net
