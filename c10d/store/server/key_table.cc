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

// Returns the bytes that a wait for `key` counts for. The key is stored twice:
// in the client, and in the table of waiters.
size_t CostOfWaitingFor(std::string_view key) { return 2 * CostOf(key); }

// Returns the length of a key or value in a reply.
size_t EncodedSize(std::string_view bytes) {
  return sizeof(uint64_t) + bytes.size();
}

// Allocates room for a reply of `bytes` in the client's output. Fails if that
// exceeds the protocol's limit, or the client's.
absl::Status ReserveReply(KeyTable::Client& client, size_t bytes) {
  // The largest value still fits in a reply, with its length.
  if (bytes > protocol::kMaxMessageBytes + sizeof(uint64_t)) {
    return ResourceExhausted("a reply exceeds %d bytes",
                             protocol::kMaxMessageBytes);
  }
  TANDEM_RETURN_IF_ERROR(client.MakeRoom(bytes));
  // The request may also end the client's own wait.
  client.output().reserve(client.output().size() + bytes +
                          sizeof(protocol::kWaitEnded));
  return absl::OkStatus();
}

// Erases a key or an iterator from a hash table, and shrinks the table once it
// is mostly empty. Its memory thus stays in proportion to what is counted.
template <typename Table, typename Entry>
void EraseAndShrink(Table& table, const Entry& entry) {
  table.erase(entry);
  if (table.size() < table.capacity() / 4) table.rehash(0);
}

}  // namespace

void KeyTable::Client::ForgetWait() {
  awaited_keys_ = std::vector<std::string>();
  missing_keys_ = awaited_bytes_ = 0;
}

absl::Status KeyTable::Handle(const protocol::Request& request, Client& client,
                              BeforeWrite before_write) {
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
      TANDEM_RETURN_IF_ERROR(before_write());
      for (size_t i = 0; i < keys.size(); ++i) Set(keys[i], values[i]);
      break;
    case Opcode::kGet:
    case Opcode::kMultiGet:
      return PutValues(keys, client);
    case Opcode::kCompareSet:
      return CompareSet(keys[0], values[0], values[1], client, before_write);
    case Opcode::kAppend:
      return Append(keys[0], values[0], client, before_write);
    case Opcode::kAdd: {
      TANDEM_ASSIGN_OR_RETURN(
          const int64_t total,
          AddToCounter(keys[0], request.number, before_write));
      Put(reply, total);
      WakeWaiters(keys[0]);
      break;
    }
    case Opcode::kDelete:
      TANDEM_RETURN_IF_ERROR(before_write());
      Put<int64_t>(reply, Delete(keys[0]) ? 1 : 0);
      break;
    case Opcode::kCheck: {
      const bool present = std::all_of(keys.begin(), keys.end(), [&](auto key) {
        return IsPresent(key) || key == protocol::kReadsMissingKeys;
      });
      Put(reply, present ? protocol::kAllPresent : protocol::kSomeMissing);
      break;
    }
    case Opcode::kWait:
      return Wait(keys, client);
    case Opcode::kBarrier:
      return JoinBarrier(keys[0], request.number, client, before_write);
    case Opcode::kCancelWait:
      CancelWait(client);
      Put(reply, protocol::kWaitCancelled);
      break;
    case Opcode::kNumKeys:
      Put<int64_t>(reply, static_cast<int64_t>(values_.size()));
      break;
    case Opcode::kListKeys:
      return PutKeys(client);
    case Opcode::kQueuePush:
      TANDEM_RETURN_IF_ERROR(before_write());
      if (!queues_.contains(keys[0])) bytes_ += CostOf(keys[0]);
      queues_[std::string(keys[0])].emplace_back(values[0]);
      bytes_ += CostOf(keys[0], values[0]);
      WakeWaiters(keys[0]);
      break;
    case Opcode::kQueuePop:
      return Pop(keys[0], client, before_write);
    case Opcode::kQueueLength: {
      const auto queue = queues_.find(keys[0]);
      Put<int64_t>(reply,
                   queue == queues_.end() ? 0 : std::ssize(queue->second));
      break;
    }
  }
  return absl::OkStatus();
}

absl::Status KeyTable::ForEachValue(
    absl::FunctionRef<absl::Status(std::string_view key, std::string_view value,
                                   bool is_queued)>
        visit) const {
  for (const auto& [key, value] : values_) {
    TANDEM_RETURN_IF_ERROR(visit(key, value, /*is_queued=*/false));
  }
  for (const auto& [name, queue] : queues_) {
    for (const std::string& value : queue) {
      TANDEM_RETURN_IF_ERROR(visit(name, value, /*is_queued=*/true));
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

std::string_view KeyTable::FindValueOrRefusal(std::string_view key) const {
  if (key.starts_with(protocol::kRefusalPrefix)) {
    for (const auto& [refusal_key, reason] : refusals_) {
      if (refusal_key == key) return reason;
    }
  }
  return Find(key);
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
    if (opcode == Opcode::kQueuePush) {
      growth += CostOf(key, value) + (queues_.contains(key) ? 0 : CostOf(key));
    } else if (!values_.contains(key)) {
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
  EraseAndShrink(values_, key);
  return true;
}

void KeyTable::Set(std::string_view key, std::string_view value) {
  // Swap in a new string: assigning would keep the memory of a longer old
  // value.
  std::string replaced(value);
  replaced.swap(FindOrCreate(key));
  bytes_ += value.size() - replaced.size();
  WakeWaiters(key);
}

absl::Status KeyTable::CompareSet(std::string_view key,
                                  std::string_view expected,
                                  std::string_view desired, Client& client,
                                  BeforeWrite before_write) {
  const bool matches = Find(key) == expected;
  const std::string_view result = matches                 ? desired
                                  : values_.contains(key) ? Find(key)
                                                          : expected;
  TANDEM_RETURN_IF_ERROR(ReserveReply(client, EncodedSize(result)));
  TANDEM_RETURN_IF_ERROR(before_write());
  if (matches) Set(key, desired);
  PutBytes(client.output_, result);
  return absl::OkStatus();
}

absl::Status KeyTable::Append(std::string_view key, std::string_view value,
                              Client& client, BeforeWrite before_write) {
  const size_t size = Find(key).size() + value.size();
  if (size > protocol::kMaxMessageBytes) {
    return ResourceExhausted("a value exceeds %d bytes",
                             protocol::kMaxMessageBytes);
  }
  // Grow the value by an eighth, where the string would double. Until the swap,
  // the old bytes exist twice.
  if (const auto entry = values_.find(key);
      entry != values_.end() && size > entry->second.capacity()) {
    TANDEM_RETURN_IF_ERROR(client.MakeRoom(entry->second.size()));
    std::string grown;
    grown.reserve(size + size / 8);
    grown.append(entry->second).swap(entry->second);
  }
  TANDEM_RETURN_IF_ERROR(before_write());
  FindOrCreate(key).append(value);
  bytes_ += value.size();
  WakeWaiters(key);
  return absl::OkStatus();
}

// The parsing is as lenient as PyTorch's: text may follow the number, and the
// sum wraps around on overflow.
absl::StatusOr<int64_t> KeyTable::AddToCounter(std::string_view key,
                                               int64_t amount,
                                               BeforeWrite before_write) {
  const auto found = values_.find(key);
  const char* const text = found == values_.end() ? "0" : found->second.c_str();
  char* end = nullptr;
  errno = 0;
  const int64_t current = std::strtoll(text, &end, 10);
  if (end == text || errno != 0) {
    return InvalidArgument("the value is not a number");
  }
  const auto total = static_cast<int64_t>(static_cast<uint64_t>(current) +
                                          static_cast<uint64_t>(amount));
  TANDEM_RETURN_IF_ERROR(before_write());
  std::string& entry = FindOrCreate(key);
  bytes_ -= std::exchange(entry, std::to_string(total)).size();
  bytes_ += entry.size();
  return total;
}

absl::Status KeyTable::JoinBarrier(std::string_view key, int64_t size,
                                   Client& client, BeforeWrite before_write) {
  CancelWait(client);
  TANDEM_ASSIGN_OR_RETURN(const int64_t arrived,
                          AddToCounter(key, 1, before_write));
  if (arrived >= size) {
    Put(client.output_, protocol::kWaitEnded);
    WakeWaiters(key);
  } else {
    AddWaiter(key, client);
  }
  return absl::OkStatus();
}

absl::Status KeyTable::Wait(const std::vector<std::string_view>& keys,
                            Client& client) {
  CancelWait(client);
  size_t missing = 0;
  size_t bytes = 0;
  for (const std::string_view key : keys) {
    if (IsPresent(key)) continue;
    ++missing;
    bytes += CostOfWaitingFor(key);
  }
  if (missing == 0) {
    Put(client.output_, protocol::kWaitEnded);
    return absl::OkStatus();
  }
  TANDEM_RETURN_IF_ERROR(client.MakeRoom(bytes));
  client.awaited_keys_.reserve(missing);
  for (const std::string_view key : keys) {
    if (!IsPresent(key)) AddWaiter(key, client);
  }
  return absl::OkStatus();
}

absl::Status KeyTable::Pop(std::string_view key, Client& client,
                           BeforeWrite before_write) {
  const auto entry = queues_.find(key);
  if (entry == queues_.end()) {
    TANDEM_RETURN_IF_ERROR(before_write());
    Put<int64_t>(client.output_, 0);
    return absl::OkStatus();
  }
  std::list<std::string>& queue = entry->second;
  TANDEM_RETURN_IF_ERROR(
      ReserveReply(client, sizeof(int64_t) + EncodedSize(queue.front())));
  TANDEM_RETURN_IF_ERROR(before_write());
  Put<int64_t>(client.output_, std::ssize(queue));
  PutBytes(client.output_, queue.front());
  bytes_ -= CostOf(key, queue.front());
  queue.pop_front();
  if (queue.empty()) {
    bytes_ -= CostOf(key);
    EraseAndShrink(queues_, entry);
  }
  return absl::OkStatus();
}

absl::Status KeyTable::PutValues(const std::vector<std::string_view>& keys,
                                 Client& client) const {
  size_t bytes = 0;
  for (const std::string_view key : keys) {
    bytes += EncodedSize(FindValueOrRefusal(key));
  }
  TANDEM_RETURN_IF_ERROR(ReserveReply(client, bytes));
  for (const std::string_view key : keys) {
    PutBytes(client.output_, FindValueOrRefusal(key));
  }
  return absl::OkStatus();
}

absl::Status KeyTable::PutKeys(Client& client) const {
  size_t bytes = sizeof(uint64_t);
  for (const auto& [key, value] : values_) bytes += EncodedSize(key);
  TANDEM_RETURN_IF_ERROR(ReserveReply(client, bytes));
  Put<uint64_t>(client.output_, values_.size());
  for (const auto& [key, value] : values_) PutBytes(client.output_, key);
  return absl::OkStatus();
}

void KeyTable::AddWaiter(std::string_view key, Client& client) {
  client.awaited_keys_.emplace_back(key);
  client.awaited_bytes_ += CostOfWaitingFor(key);
  // A key that the wait lists twice is needed only once.
  if (waiters_[std::string(key)].insert(&client).second) ++client.missing_keys_;
}

void KeyTable::WakeWaiters(std::string_view key) {
  const auto entry = waiters_.find(key);
  if (entry == waiters_.end()) return;
  for (Client* client : entry->second) {
    if (--client->missing_keys_ > 0) continue;
    client->ForgetWait();
    Put(client->output_, protocol::kWaitEnded);
    client->OnWoken();
  }
  EraseAndShrink(waiters_, entry);
}

void KeyTable::CancelWait(Client& client) {
  for (const std::string& key : client.awaited_keys_) {
    const auto entry = waiters_.find(key);
    if (entry == waiters_.end()) continue;
    EraseAndShrink(entry->second, &client);
    if (entry->second.empty()) EraseAndShrink(waiters_, entry);
  }
  client.ForgetWait();
}

}  // namespace tandem::c10d
