// Writer and Reader, through which a Codec puts values into the message of a
// request or reply and takes them out again.

#ifndef TANDEM_C10D_RPC_MESSAGE_H_
#define TANDEM_C10D_RPC_MESSAGE_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/tensor.h"

namespace tandem::c10d::rpc {

// Serialises values of type T. codec.h has the specialisations, and says how to
// add one.
template <typename T>
struct Codec;

namespace internal {

class AgentInterface;

// Ambient state that follows a call into its handler, and on into the calls
// that the handler makes, as baggage does in distributed tracing. Distributed
// autograd's context is one. Only the id is sent; the callee maps it to an
// object of its own through AgentInterface::Extension.
class Baggage {
 public:
  virtual ~Baggage() = default;

  // Returns the id that requests carry. Never zero, which means no baggage.
  virtual uint64_t id() const = 0;

  // Returns the agent that the id belongs to. Calls made through any other
  // agent do not carry this baggage.
  virtual const AgentInterface* agent() const = 0;
};

// Attaches `baggage` to the calls that this thread makes while the scope lasts.
// Null means no baggage. Scopes nest, and the innermost applies.
class [[nodiscard]] BaggageScope {
 public:
  explicit BaggageScope(std::shared_ptr<Baggage> baggage);
  BaggageScope(const BaggageScope&) = delete;
  BaggageScope& operator=(const BaggageScope&) = delete;
  ~BaggageScope();

  // Returns the baggage of this thread's innermost scope, or null.
  static std::shared_ptr<Baggage> Current();

 private:
  const std::shared_ptr<Baggage> baggage_;
  const BaggageScope* const outer_;
};

struct RemoteReference;

// A serialised request or reply.
struct Message {
  // The encoded values, including the elements of small tensors.
  std::string body;

  // The elements of large tensors, one blob each, in the order of writing.
  std::vector<Storage> blobs;

  // The Remotes, in the order of writing. In a received message, null stands
  // for a value that its owner has already freed.
  std::vector<std::shared_ptr<RemoteReference>> references;
};

// Allocates the blobs of messages to one worker, if possible in memory that the
// worker can read without another copy.
class BlobAllocator {
 public:
  virtual ~BlobAllocator() = default;
  virtual absl::StatusOr<Storage> NewBlob(size_t bytes) = 0;
};

// The state that Writer and Reader share: the message, the peer, the call's
// baggage and the first error.
class Cursor {
 public:
  // Returns the rank that the message is going to, or came from.
  int peer() const { return peer_; }

  // Returns the baggage of the call, or null.
  const std::shared_ptr<Baggage>& baggage() const { return baggage_; }

  void set_baggage(std::shared_ptr<Baggage> baggage) {
    baggage_ = std::move(baggage);
  }

  // Records `error`, which fails the call, unless there is an earlier one. An
  // OK status is ignored.
  void Fail(const absl::Status& error) { status_.Update(error); }
  const absl::Status& status() const { return status_; }

 protected:
  Cursor(int peer, std::shared_ptr<Baggage> baggage, Message message)
      : message_(std::move(message)),
        peer_(peer),
        baggage_(std::move(baggage)) {}

  Message message_;

 private:
  int peer_;
  std::shared_ptr<Baggage> baggage_;
  absl::Status status_;
};

}  // namespace internal

// Serialises values into a message. After an error it ignores further writes.
//
// Move-only and thread-compatible.
class Writer : public internal::Cursor {
 public:
  // `limit` is the most bytes that the message may have, including its blobs.
  Writer(internal::BlobAllocator* blob_allocator, int peer, size_t limit,
         bool is_reply, std::shared_ptr<internal::Baggage> baggage)
      : Cursor(peer, std::move(baggage), {}),
        blob_allocator_(blob_allocator),
        limit_(limit),
        is_reply_(is_reply) {}

  // Appends each of `values`, using the Codec of its type.
  template <typename... Ts>
  void Write(const Ts&... values) {
    (Codec<std::decay_t<const Ts>>::Write(*this, values), ...);
  }

  // Returns whether the message is a reply rather than a request.
  bool is_reply() const { return is_reply_; }

  // Appends the bytes of a trivially copyable value. This and the Write methods
  // below are the primitives on which codecs are built.
  template <typename T>
  void WritePlain(T value) {
    if (Reserve(sizeof(T))) {
      message_.body.append(reinterpret_cast<const char*>(&value), sizeof(T));
    }
  }

  // Appends the length of `text` and then its bytes.
  void WriteText(std::string_view text);

  // Appends the dtype, the shape and a contiguous CPU copy of the elements.
  // Blocks until that copy is complete.
  void WriteTensor(const Tensor& tensor);

  // Appends the reference behind a Remote. Fails the message if it is null.
  void WriteReference(
      const std::shared_ptr<internal::RemoteReference>& reference);

  // Returns the message, or the first error.
  absl::StatusOr<internal::Message> Finish() &&;

 private:
  // Counts `bytes` towards the limit, and fails the message if they exceed it.
  // Returns whether the caller should go on to write them.
  bool Reserve(size_t bytes);

  internal::BlobAllocator* blob_allocator_;
  size_t limit_;
  size_t used_ = 0;
  bool is_reply_;
};

// Deserialises values from a message, in the order in which they were written.
// It checks every length against the message. After an error, reads yield zeros
// and empty values.
//
// Thread-compatible.
class Reader : public internal::Cursor {
 public:
  Reader(internal::Message message, int peer,
         std::shared_ptr<internal::Baggage> baggage)
      : Cursor(peer, std::move(baggage), std::move(message)) {}

  // Reads into each of `values`, using the Codec of its type.
  template <typename... Ts>
  void Read(Ts&... values) {
    (Codec<Ts>::Read(*this, values), ...);
  }

  // Reads what WritePlain wrote. This and the Read methods below are the
  // primitives on which codecs are built.
  template <typename T>
  T ReadPlain() {
    T value = {};
    ReadBytes(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }

  // Reads a 64-bit count of items that each take at least one byte. Fails if
  // the rest of the message is too short for them, so that a damaged count
  // cannot cause a huge allocation.
  size_t ReadCount();

  // Returns a view into the message, which this reader owns.
  std::string_view ReadText() { return ReadBytes(ReadCount()); }

  // Reads a tensor. A large one uses its blob's memory without a copy.
  Tensor ReadTensor();

  // Reads the reference behind a Remote. Fails with NotFound, and returns null,
  // if this worker owned the value and has freed it.
  std::shared_ptr<internal::RemoteReference> ReadReference();

  // Returns the first error, or DataLoss if part of the body was not read.
  absl::Status Finish() const;

 private:
  // Consumes `count` bytes of the body. Returns an empty view after an error.
  std::string_view ReadBytes(size_t count);

  // Implements ReadTensor, returning the error rather than recording it.
  absl::StatusOr<Tensor> TryReadTensor();

  // How much of the message's body, blobs and references has been consumed.
  size_t position_ = 0;
  size_t next_blob_ = 0;
  size_t next_reference_ = 0;
};

}  // namespace tandem::c10d::rpc

#endif  // TANDEM_C10D_RPC_MESSAGE_H_
