#include "tandem/c10d/store/server/key_table.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

using protocol::Opcode;
using protocol::Put;
using protocol::PutBytes;

// Returns the bytes that an entry counts for: its key, its value and an
// estimate of the table's overhead.
size_t CostOf(std::string_view key, std::string_view value = {}) {
  constexpr size_t kOverhead = 128;
  return kOverhead + key.size() + value.size();
}

// Appends a key or value to the reply that begins at offset `start` of `reply`.
// Fails if that reply would exceed the protocol's limit.
absl::Status PutBytesWithinLimit(std::string& reply, size_t start,
                                 std::string_view bytes) {
  if (reply.size() - start + bytes.size() > protocol::kMaxMessageBytes) {
    return ResourceExhausted("a reply exceeds %d bytes",
                             protocol::kMaxMessageBytes);
  }
  PutBytes(reply, bytes);
  return absl::OkStatus();
}

}  // namespace

absl::Status KeyTable::Handle(const protocol::Request& request,
                              Client& client) {
  if (client.validated_ == (request.opcode == Opcode::kValidate)) {
    return InvalidArgument("a connection must validate first, and only once");
  }
  if (protocol::Writes(request.opcode)) {
    TANDEM_RETURN_IF_ERROR(CheckCapacity(request));
  }
  const auto& keys = request.keys;
  const auto& values = request.values;
  std::string& reply = client.output_;
  switch (request.opcode) {
    case Opcode::kValidate:
      client.validated_ = request.number == protocol::kMagic;
      if (!client.validated_) return InvalidArgument("wrong magic number");
      break;
    case Opcode::kPing:
      if (!client.id_) client.id_ = request.number;
      Put(reply, static_cast<uint32_t>(request.number));
      break;
    case Opcode::kSet:
    case Opcode::kMultiSet:
      for (size_t i = 0; i < keys.size(); ++i) Set(keys[i], values[i]);
      break;
    case Opcode::kGet:
    case Opcode::kMultiGet:
      return PutValues(request, reply);
    case Opcode::kCompareSet:
      PutBytes(reply, CompareSet(keys[0], values[0], values[1]));
      break;
    case Opcode::kAppend:
      return Append(keys[0], values[0]);
    case Opcode::kAdd: {
      TANDEM_ASSIGN_OR_RETURN(const int64_t total,
                              AddToCounter(keys[0], request.number));
      Put(reply, total);
      WakeWaiters(keys[0]);
      break;
    }
    case Opcode::kDelete:
      Put<int64_t>(reply, Delete(keys[0]) ? 1 : 0);
      break;
    case Opcode::kCheck: {
      const bool present = std::all_of(
          keys.begin(), keys.end(), [&](auto key) { return IsPresent(key); });
      Put(reply, present ? protocol::kAllPresent : protocol::kSomeMissing);
      break;
    }
    case Opcode::kWait:
      CancelWait(client);
      for (const std::string_view key : keys) {
        if (!IsPresent(key)) AddWaiter(key, client);
      }
      if (client.awaited_keys_.empty()) Put(reply, protocol::kWaitEnded);
      break;
    case Opcode::kBarrier:
      return JoinBarrier(keys[0], request.number, client);
    case Opcode::kCancelWait:
      CancelWait(client);
      Put(reply, protocol::kWaitCancelled);
      break;
    case Opcode::kNumKeys:
      Put<int64_t>(reply, static_cast<int64_t>(values_.size()));
      break;
    case Opcode::kListKeys:
      return PutKeys(reply);
    case Opcode::kQueuePush:
      queues_[std::string(keys[0])].emplace_back(values[0]);
      bytes_ += CostOf(keys[0], values[0]);
      WakeWaiters(keys[0]);
      break;
    case Opcode::kQueuePop:
      Pop(keys[0], reply);
      break;
    case Opcode::kQueueLength: {
      const auto queue = queues_.find(keys[0]);
      Put<int64_t>(reply,
                   queue == queues_.end() ? 0 : std::ssize(queue->second));
      break;
    }
  }
  return absl::OkStatus();
}

void KeyTable::RecordRefusal(const Client& client, const absl::Status& reason) {
  constexpr size_t kMaxRefusals = 256;
  if (!client.id_) return;
  if (refusals_.size() == kMaxRefusals) refusals_.pop_front();
  refusals_.emplace_back(
      protocol::RefusalKey(*client.id_),
      absl::StrFormat("%d %s", static_cast<int>(reason.code()),
                      reason.message()));
}

std::string_view KeyTable::Find(std::string_view key) const {
  const auto entry = values_.find(key);
  return entry == values_.end() ? std::string_view() : entry->second;
}

absl::Status KeyTable::CheckCapacity(const protocol::Request& request) const {
  const Opcode opcode = request.opcode;
  if (opcode == Opcode::kDelete || opcode == Opcode::kQueuePop) {
    return absl::OkStatus();
  }
  size_t growth = 0;
  for (size_t i = 0; i < request.keys.size(); ++i) {
    const std::string_view key = request.keys[i];
    const std::string_view value = request.values.empty() ? ""
                                   : opcode == Opcode::kCompareSet
                                       ? request.values[1]
                                       : request.values[i];
    if (opcode == Opcode::kQueuePush || !values_.contains(key)) {
      growth += CostOf(key, value);
    } else {
      growth += value.size() - (opcode == Opcode::kAppend
                                    ? 0
                                    : std::min(value.size(), Find(key).size()));
    }
  }
  if (growth <= max_bytes_ - std::min(bytes_, max_bytes_)) {
    return absl::OkStatus();
  }
  return ResourceExhausted(
      "the store holds %d bytes, and %d more would exceed its limit of %d",
      bytes_, growth, max_bytes_);
}

std::string& KeyTable::FindOrCreate(std::string_view key) {
  const auto [entry, is_new] = values_.try_emplace(std::string(key));
  if (is_new) bytes_ += CostOf(key);
  return entry->second;
}

bool KeyTable::Delete(std::string_view key) {
  if (!values_.contains(key)) return false;
  bytes_ -= CostOf(key, Find(key));
  return values_.erase(key) > 0;
}

void KeyTable::Set(std::string_view key, std::string_view value) {
  // Swap in a new string: assigning would keep the memory of a longer old
  // value.
  std::string replaced(value);
  replaced.swap(FindOrCreate(key));
  bytes_ += value.size() - replaced.size();
  WakeWaiters(key);
}

std::string_view KeyTable::CompareSet(std::string_view key,
                                      std::string_view expected,
                                      std::string_view desired) {
  if (Find(key) == expected) Set(key, desired);
  return values_.contains(key) ? Find(key) : expected;
}

absl::Status KeyTable::Append(std::string_view key, std::string_view value) {
  if (Find(key).size() + value.size() > protocol::kMaxMessageBytes) {
    return ResourceExhausted("a value exceeds %d bytes",
                             protocol::kMaxMessageBytes);
  }
  FindOrCreate(key).append(value);
  bytes_ += value.size();
  WakeWaiters(key);
  return absl::OkStatus();
}

// The parsing is as lenient as PyTorch's: text may follow the number, and the
// sum wraps around on overflow.
absl::StatusOr<int64_t> KeyTable::AddToCounter(std::string_view key,
                                               int64_t amount) {
  const std::string text(values_.contains(key) ? Find(key) : "0");
  char* end = nullptr;
  errno = 0;
  const int64_t current = std::strtoll(text.c_str(), &end, 10);
  if (end == text.c_str() || errno != 0) {
    return InvalidArgument("the value is not a number");
  }
  const auto total = static_cast<int64_t>(static_cast<uint64_t>(current) +
                                          static_cast<uint64_t>(amount));
  std::string& entry = FindOrCreate(key);
  bytes_ -= std::exchange(entry, std::to_string(total)).size();
  bytes_ += entry.size();
  return total;
}

absl::Status KeyTable::JoinBarrier(std::string_view key, int64_t size,
                                   Client& client) {
  CancelWait(client);
  TANDEM_ASSIGN_OR_RETURN(const int64_t arrived, AddToCounter(key, 1));
  if (arrived >= size) {
    Put(client.output_, protocol::kWaitEnded);
    WakeWaiters(key);
  } else {
    AddWaiter(key, client);
  }
  return absl::OkStatus();
}

void KeyTable::Pop(std::string_view key, std::string& reply) {
  const auto queue = queues_.find(key);
  if (queue == queues_.end()) return Put<int64_t>(reply, 0);
  Put<int64_t>(reply, std::ssize(queue->second));
  PutBytes(reply, queue->second.front());
  bytes_ -= CostOf(key, queue->second.front());
  queue->second.pop_front();
  if (queue->second.empty()) queues_.erase(queue);
}

absl::Status KeyTable::PutValues(const protocol::Request& request,
                                 std::string& reply) const {
  const size_t start = reply.size();
  for (const std::string_view key : request.keys) {
    const auto refusal =
        key.starts_with(protocol::kRefusalPrefix)
            ? std::ranges::find(refusals_, key,
                                &decltype(refusals_)::value_type::first)
            : refusals_.end();
    TANDEM_RETURN_IF_ERROR(PutBytesWithinLimit(
        reply, start,
        refusal == refusals_.end() ? Find(key) : refusal->second));
  }
  return absl::OkStatus();
}

absl::Status KeyTable::PutKeys(std::string& reply) const {
  const size_t start = reply.size();
  Put<uint64_t>(reply, values_.size());
  for (const auto& [key, value] : values_) {
    TANDEM_RETURN_IF_ERROR(PutBytesWithinLimit(reply, start, key));
  }
  return absl::OkStatus();
}

void KeyTable::AddWaiter(std::string_view key, Client& client) {
  client.awaited_keys_.emplace(key);
  // The key is stored twice: in the client, and in waiters_.
  client.awaited_bytes_ += 2 * CostOf(key);
  waiters_[std::string(key)].insert(&client);
}

void KeyTable::WakeWaiters(std::string_view key) {
  const auto entry = waiters_.find(key);
  if (entry == waiters_.end()) return;
  for (Client* client : entry->second) {
    client->awaited_keys_.erase(entry->first);
    if (!client->awaited_keys_.empty()) continue;
    client->awaited_bytes_ = 0;
    Put(client->output_, protocol::kWaitEnded);
    client->OnWoken();
  }
  waiters_.erase(entry);
}

void KeyTable::CancelWait(Client& client) {
  for (const std::string& key : client.awaited_keys_) {
    const auto entry = waiters_.find(key);
    entry->second.erase(&client);
    if (entry->second.empty()) waiters_.erase(entry);
  }
  client.awaited_keys_.clear();
  client.awaited_bytes_ = 0;
}

}  // namespace tandem::c10d
