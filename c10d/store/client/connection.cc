#include "tandem/c10d/store/client/connection.h"

#include <unistd.h>

#include <array>
#include <chrono>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/strings/numbers.h"
#include "tandem/c10d/store/client/grace_period.h"
#include "tandem/c10d/store/wire/protocol.h"

namespace tandem::c10d {
namespace {

using protocol::Opcode;
using protocol::Put;

absl::Status NotAStore() {
  return DataLoss("the reply does not follow the TCPStore protocol");
}

}  // namespace

// The id need not be secret, so a hash of the thread and the time will do. A
// std::random_device would probe the processor, which is slow in a virtual
// machine.
uint32_t StoreConnection::NewId() {
  return static_cast<uint32_t>(absl::HashOf(
      gettid(), std::chrono::steady_clock::now().time_since_epoch().count()));
}

absl::Status StoreConnection::QueryRefusalReason(const StoreConnection& other) {
  std::string request;
  Put(request, Opcode::kValidate);
  Put(request, protocol::kMagic);
  Put(request, Opcode::kGet);
  protocol::PutBytes(request, protocol::RefusalKey(other.id_));
  deadline_ = Deadline::After(GracePeriod());
  const std::string reason = Send(request).ok() ? ReadBytes().value_or("") : "";
  const size_t space = reason.find(' ');
  int code = 0;
  if (space == std::string::npos ||
      !absl::SimpleAtoi(reason.substr(0, space), &code)) {
    return absl::OkStatus();
  }
  return {code == static_cast<int>(absl::StatusCode::kResourceExhausted)
              ? absl::StatusCode::kResourceExhausted
              : absl::StatusCode::kInvalidArgument,
          reason.substr(space + 1)};
}

absl::Status StoreConnection::Handshake() {
  std::string request;
  Put(request, Opcode::kValidate);
  Put(request, protocol::kMagic);
  return SendAndConfirm(std::move(request));
}

absl::StatusOr<std::optional<uint64_t>>
StoreConnection::HandshakeAndFindJournal() {
  std::string request;
  Put(request, Opcode::kValidate);
  Put(request, protocol::kMagic);
  Put(request, Opcode::kPing);
  Put(request, id_);
  // Every server answers a CHECK, whereas some hang up on GET of a missing key.
  Put(request, Opcode::kCheck);
  Put<uint64_t>(request, 1);
  protocol::PutBytes(request, protocol::kJournalKey);
  TANDEM_RETURN_IF_ERROR(Send(request));
  TANDEM_ASSIGN_OR_RETURN(const uint32_t echo, Read<uint32_t>());
  if (echo != id_) return NotAStore();
  TANDEM_ASSIGN_OR_RETURN(const uint8_t presence, Read<uint8_t>());
  if (presence != protocol::kAllPresent) return std::nullopt;

  request.clear();
  Put(request, Opcode::kGet);
  protocol::PutBytes(request, protocol::kJournalKey);
  TANDEM_RETURN_IF_ERROR(Send(request));
  TANDEM_ASSIGN_OR_RETURN(const uint64_t length, Read<uint64_t>());
  if (length != 2 * sizeof(uint64_t)) return NotAStore();
  TANDEM_ASSIGN_OR_RETURN(const uint64_t store_id, Read<uint64_t>());
  TANDEM_ASSIGN_OR_RETURN(const uint64_t position, Read<uint64_t>());
  session_ = WriteSession{.tag = {.session = protocol::RandomId()},
                          .server_position = position};
  WatchForSilence();
  return store_id;
}

bool StoreConnection::NeedsTag(std::string_view request) const {
  return session_ && !request.empty() &&
         protocol::Writes(static_cast<Opcode>(request[0]));
}

absl::Status StoreConnection::SendRequest(std::string_view request) {
  if (!NeedsTag(request)) return Send(request);
  // A barrier gets its receipt even if its timeout is zero.
  const Deadline deadline =
      std::exchange(deadline_, WithGracePeriod(deadline_));
  const bool is_repeated = std::exchange(session_->is_unanswered, true);
  do {
    if (!is_repeated) {
      ++session_->tag.sequence;
      session_->tag.seen_position = session_->server_position;
    }
    std::string tagged;
    protocol::PutTag(tagged, session_->tag);
    TANDEM_RETURN_IF_ERROR(Send(tagged.append(request)));
    TANDEM_ASSIGN_OR_RETURN(const uint8_t receipt, Read<uint8_t>());
    TANDEM_ASSIGN_OR_RETURN(session_->server_position, Read<uint64_t>());
    if (receipt == protocol::kWriteApplied) {
      if (request[0] == static_cast<char>(Opcode::kBarrier)) {
        deadline_ = deadline;
      }
      return absl::OkStatus();
    }
    if (receipt != protocol::kWriteForgotten) return NotAStore();
    if (is_repeated) {
      return absl::UnknownError(
          "outcome unknown: the connection broke, and the store no longer "
          "remembers what became of this write");
    }
    // The server has forgotten this session while it was idle. It has ignored
    // the only copy of the write, so a new tag with the new position is safe.
  } while (!deadline_.Expired());
  return absl::DeadlineExceededError("timed out");
}

absl::Status StoreConnection::SendAndConfirm(std::string request) {
  if (NeedsTag(request)) return SendRequest(request);
  Put(request, Opcode::kPing);
  Put(request, id_);
  TANDEM_RETURN_IF_ERROR(Send(request));
  TANDEM_ASSIGN_OR_RETURN(const uint32_t echo, Read<uint32_t>());
  return echo == id_ ? absl::OkStatus() : NotAStore();
}

absl::StatusOr<bool> StoreConnection::ReadsMissingKeys() {
  if (!reads_missing_keys_) {
    std::string request;
    Put(request, Opcode::kCheck);
    Put<uint64_t>(request, 1);
    protocol::PutBytes(request, protocol::kReadsMissingKeys);
    TANDEM_RETURN_IF_ERROR(Send(request));
    TANDEM_ASSIGN_OR_RETURN(const uint8_t presence, Read<uint8_t>());
    reads_missing_keys_ = presence == protocol::kAllPresent;
  }
  return *reads_missing_keys_;
}

absl::StatusOr<bool> StoreConnection::Wait(std::string_view request) {
  TANDEM_RETURN_IF_ERROR(SendRequest(request));
  return AwaitEndOfWait();
}

absl::StatusOr<bool> StoreConnection::AwaitEndOfWait() {
  TANDEM_ASSIGN_OR_RETURN(const bool answered,
                          input_.empty() ? AwaitReply() : true);
  const bool late = !answered;
  deadline_ = WithGracePeriod(deadline_);
  if (late) {
    TANDEM_RETURN_IF_ERROR(
        Send(std::string(1, static_cast<char>(Opcode::kCancelWait))));
  }

  // If the wait ended before the server saw the cancellation, the server
  // answers both requests, so there are two replies to read.
  TANDEM_ASSIGN_OR_RETURN(uint8_t reply, Read<uint8_t>());
  const bool ended = reply == protocol::kWaitEnded;
  if (ended && late) {
    TANDEM_ASSIGN_OR_RETURN(reply, Read<uint8_t>());
  }
  if (reply != (late ? protocol::kWaitCancelled : protocol::kWaitEnded)) {
    return NotAStore();
  }
  return ended;
}

absl::StatusOr<std::string> StoreConnection::ReadBytes() {
  TANDEM_ASSIGN_OR_RETURN(const uint64_t length, Read<uint64_t>());
  if (length > protocol::kMaxMessageBytes) {
    return ResourceExhausted("a value of %d bytes exceeds the limit of %d",
                             length, protocol::kMaxMessageBytes);
  }
  std::string bytes(length, '\0');
  TANDEM_RETURN_IF_ERROR(ReadInto(bytes.data(), bytes.size()));
  return bytes;
}

absl::Status StoreConnection::ReadInto(char* destination, size_t count) {
  // Read ahead, so that one system call fetches a length and the bytes after
  // it.
  if (input_.empty() && count > 0) {
    std::array<char, 1024> ahead;
    TANDEM_ASSIGN_OR_RETURN(const size_t received,
                            ReceiveSome(absl::MakeSpan(ahead)));
    input_.assign(ahead.data(), received);
  }
  size_t done = input_.copy(destination, count);
  input_.erase(0, done);
  while (done < count) {
    TANDEM_ASSIGN_OR_RETURN(const size_t received,
                            ReceiveSome({destination + done, count - done}));
    done += received;
  }
  return absl::OkStatus();
}

}  // namespace tandem::c10d
