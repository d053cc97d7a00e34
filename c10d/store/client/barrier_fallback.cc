#include "tandem/c10d/store/client/barrier_fallback.h"

#include <string_view>
#include <utility>

#include "tandem/c10d/store/client/grace_period.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/status.h"

// The keys that the fallback uses beside a barrier's counter, "/<key>". They
// have no leading slash, so they cannot collide with users' keys.
//
//   barrier/openings/<key>  How many times the barrier has opened.
//   barrier/<n>/<key>       Set when it opens after n earlier openings.
//
// Counting the openings keeps an earlier barrier, whose counter has since been
// deleted, from releasing the callers of a new one.

namespace tandem::c10d {
namespace {

// Returns the start of a request whose first field is `key`.
std::string RequestFor(protocol::Opcode opcode, std::string_view key) {
  std::string request;
  protocol::Put(request, opcode);
  protocol::PutBytes(request, key);
  return request;
}

// Adds `amount` to the counter at `key`, and returns the new total.
absl::StatusOr<int64_t> SendAdd(StoreConnection& connection,
                                std::string_view key, int64_t amount) {
  std::string request = RequestFor(protocol::Opcode::kAdd, key);
  protocol::Put(request, amount);
  TANDEM_RETURN_IF_ERROR(connection.Send(request));
  return connection.Read<int64_t>();
}

}  // namespace

bool HangsUpOnBarrier(ConnectionPool& pool, Deadline deadline) {
  // A barrier of size 1 opens at once, and the DELETE removes its counter.
  constexpr std::string_view kKey = "barrier/probe";
  std::string request = RequestFor(protocol::Opcode::kBarrier, kKey);
  protocol::Put<int64_t>(request, 1);
  request += RequestFor(protocol::Opcode::kDelete, kKey);

  bool hung_up = false;
  const auto probe = [&](StoreConnection& connection) -> absl::Status {
    TANDEM_RETURN_IF_ERROR(connection.SendAndConfirm(""));
    TANDEM_RETURN_IF_ERROR(connection.Send(request));
    const absl::Status reply = connection.Read<uint8_t>().status();
    hung_up = absl::IsUnavailable(reply);
    return reply.ok() ? connection.Read<int64_t>().status() : reply;
  };
  pool.WithConnection(WithGracePeriod(deadline), probe).IgnoreError();
  return hung_up;
}

absl::StatusOr<bool> BarrierWithoutOpcode(StoreConnection& connection,
                                          const std::string& key, int64_t size,
                                          Deadline deadline) {
  // Room for "barrier/" and the digits of any count.
  constexpr size_t kMaxAddedBytes = 32;
  if (key.size() > protocol::kMaxKeyBytes - kMaxAddedBytes) {
    return InvalidArgument(
        "the server has no BARRIER operation, so the key may have only %d "
        "bytes",
        protocol::kMaxKeyBytes - kMaxAddedBytes - 1);
  }
  connection.set_deadline(WithGracePeriod(deadline));
  // Read the openings before arriving, since any arrival may open the barrier.
  const std::string openings_key = "barrier/openings" + key;
  TANDEM_ASSIGN_OR_RETURN(const int64_t openings,
                          SendAdd(connection, openings_key, 0));
  const std::string open_key = absl::StrFormat("barrier/%d%s", openings, key);
  TANDEM_ASSIGN_OR_RETURN(const int64_t arrivals, SendAdd(connection, key, 1));

  if (arrivals >= size) {
    TANDEM_RETURN_IF_ERROR(SendAdd(connection, openings_key, 1).status());
    std::string set = RequestFor(protocol::Opcode::kSet, open_key);
    protocol::PutBytes(set, "1");
    TANDEM_RETURN_IF_ERROR(connection.SendAndConfirm(std::move(set)));
    return true;
  }
  std::string wait;
  protocol::Put(wait, protocol::Opcode::kWait);
  protocol::Put<uint64_t>(wait, 1);
  protocol::PutBytes(wait, open_key);
  connection.set_deadline(deadline);
  return connection.Wait(wait);
}

}  // namespace tandem::c10d
