#ifndef TANDEM_C10D_STORE_SERVER_KEY_TABLE_H_
#define TANDEM_C10D_STORE_SERVER_KEY_TABLE_H_

#include <cstdint>
#include <deque>
#include <list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/hash/hash.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/store/wire/protocol.h"

namespace tandem::c10d {

// The logic of a store server, without any I/O: the keys, the queues, which
// client waits for which key, and the reply to each request. TcpStoreServer
// drives it from sockets, and LocalTable from its callers' threads.
//
// Nothing blocks. A WAIT or BARRIER that is not yet satisfied registers its
// client as a waiter. The request that later satisfies it appends the reply to
// the waiter's output, and calls the waiter's OnWoken.
//
// Thread-compatible.
class KeyTable {
 public:
  // The table's state for one connection. A client has at most one wait
  // pending: a new wait replaces the previous one.
  class Client {
   public:
    virtual ~Client() = default;

    // Returns the replies that have not been sent yet. The table appends to
    // them, and the subclass removes what it sends.
    std::string& output() { return output_; }

    // Returns whether the client has sent VALIDATE.
    bool validated() const { return validated_; }

    // Returns an estimate of the memory that the pending wait takes.
    size_t awaited_bytes() const { return awaited_bytes_; }

    // Called when a request has ended this client's pending wait and added the
    // reply to output(). It must not call back into the table.
    virtual void OnWoken() = 0;

    // Called before the table allocates `bytes` for this client's request,
    // other than for what it stores. An error refuses the request, which then
    // has no effect. It may Disconnect other clients, and record their refusal.
    virtual absl::Status MakeRoom(size_t /*bytes*/) { return absl::OkStatus(); }

   private:
    friend class KeyTable;

    // Empties the record of the wait, and frees its memory.
    void ForgetWait();

    std::string output_;
    // Whether the client has sent VALIDATE, which must be its first request.
    bool validated_ = false;
    // The number in the client's first PING, which names its refusal key.
    std::optional<uint32_t> id_;
    size_t awaited_bytes_ = 0;
    // The keys that were missing when the pending wait began, and how many of
    // them it still needs. Empty and 0 if there is no wait.
    std::vector<std::string> awaited_keys_;
    size_t missing_keys_ = 0;
  };

  // `max_bytes` limits bytes(). See TcpStoreServerOptions::max_bytes.
  explicit KeyTable(size_t max_bytes = SIZE_MAX) : max_bytes_(max_bytes) {}

  size_t max_bytes() const { return max_bytes_; }
  void set_max_bytes(size_t max_bytes) { max_bytes_ = max_bytes; }

  // Called once for a write that has passed every check, before it changes
  // anything. An error refuses the write. It may read the table, and Disconnect
  // other clients.
  using BeforeWrite = absl::FunctionRef<absl::Status()>;

  // Applies `request`, and appends its reply, if it has one, to the client's
  // output. The protocol has no error reply, so after an error the caller
  // should hang up and Disconnect the client.
  absl::Status Handle(const protocol::Request& request, Client& client,
                      BeforeWrite before_write = absl::OkStatus);

  // Makes `client`, which has no wait pending, wait for the barrier at `key` to
  // open, without counting it as an arrival.
  void AwaitBarrier(std::string_view key, Client& client) {
    AddWaiter(key, client);
  }

  // Calls `visit` with each key and its value, and then with the values of each
  // queue, oldest first. Stops at the first error.
  absl::Status ForEachValue(
      absl::FunctionRef<absl::Status(std::string_view key,
                                     std::string_view value, bool is_queued)>
          visit) const;

  // Cancels the client's pending wait. Must be called before a client is
  // destroyed.
  void Disconnect(Client& client) { CancelWait(client); }

  // Records why the server is hanging up on `client`, so that it can ask later:
  // see protocol::kRefusalPrefix. Only the most recent reasons are kept, and
  // none for a client that has sent no PING.
  void RecordRefusal(const Client& client, const absl::Status& reason);

  // Returns the bytes of all keys, values and queues, with an overhead for each
  // entry.
  size_t bytes() const { return bytes_; }
  bool empty() const { return values_.empty() && queues_.empty(); }

 private:
  // Hashes strings and string views alike, so that a lookup copies no key.
  struct KeyHash {
    using is_transparent = void;
    size_t operator()(std::string_view key) const {
      return absl::Hash<std::string_view>()(key);
    }
  };
  // The empty slots of a flat map would take more than an entry's overhead.
  template <typename Value>
  using ByKey =
      absl::node_hash_map<std::string, Value, KeyHash, std::equal_to<>>;

  // Returns whether `key` satisfies a CHECK or WAIT, as a key or as a queue.
  bool IsPresent(std::string_view key) const {
    return values_.contains(key) || queues_.contains(key);
  }

  // Returns the value of `key`, or an empty string if the key is missing.
  std::string_view Find(std::string_view key) const;

  // Returns Find(key), or the recorded reason for a refusal key.
  std::string_view FindValueOrRefusal(std::string_view key) const;

  // Returns ResourceExhausted if `request`, which writes, could take the table
  // over max_bytes_. A full table still accepts a request that does not grow
  // it. A counter's digits are not counted here, and so may exceed the limit.
  absl::Status CheckCapacity(const protocol::Request& request) const;

  // Returns the value of `key`, which is created empty if it is missing. A
  // caller that changes the value's size must update bytes_.
  std::string& FindOrCreate(std::string_view key);

  // Delete, Set, CompareSet and Append act as the Store methods of those names.
  // A write wakes the key's waiters. CompareSet also replies to `client`.
  bool Delete(std::string_view key);
  void Set(std::string_view key, std::string_view value);
  absl::Status CompareSet(std::string_view key, std::string_view expected,
                          std::string_view desired, Client& client,
                          BeforeWrite before_write);
  absl::Status Append(std::string_view key, std::string_view value,
                      Client& client, BeforeWrite before_write);

  // Adds `amount` to the decimal counter at `key`, and returns the total. It
  // wakes no one, since a barrier's waiters must wait for the last arrival.
  absl::StatusOr<int64_t> AddToCounter(std::string_view key, int64_t amount,
                                       BeforeWrite before_write);

  // Counts the client's arrival at a barrier. Ends the wait of all its clients
  // if `size` have arrived, and otherwise makes this client wait.
  absl::Status JoinBarrier(std::string_view key, int64_t size, Client& client,
                           BeforeWrite before_write);

  // Makes the client wait for those of `keys` that are missing, or replies at
  // once if none is.
  absl::Status Wait(const std::vector<std::string_view>& keys, Client& client);

  // Replies with the queue's length and, unless that is zero, its oldest value,
  // which is removed.
  absl::Status Pop(std::string_view key, Client& client,
                   BeforeWrite before_write);

  // Replies with the FindValueOrRefusal of each of `keys`.
  absl::Status PutValues(const std::vector<std::string_view>& keys,
                         Client& client) const;

  // Replies with the number of keys, and then each key.
  absl::Status PutKeys(Client& client) const;

  // Adds `key` to the keys for which `client` waits.
  void AddWaiter(std::string_view key, Client& client);

  // Marks `key` as seen by all its waiters, and answers those that need no
  // other key.
  void WakeWaiters(std::string_view key);

  // Drops the client's pending wait, if any, without a reply.
  void CancelWait(Client& client);

  size_t max_bytes_;
  size_t bytes_ = 0;
  // Refusal keys and their values, oldest first.
  std::deque<std::pair<std::string, std::string>> refusals_;
  ByKey<std::string> values_;
  // A queue is erased when it becomes empty. It is a list, since even a deque
  // of one value takes 600 bytes.
  ByKey<std::list<std::string>> queues_;
  // The clients that still need each key.
  ByKey<absl::flat_hash_set<Client*>> waiters_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_SERVER_KEY_TABLE_H_
