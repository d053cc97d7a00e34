// What calls and replies are made of, as a Codec sees it.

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

// See codec.h.
template <typename T>
struct Codec;

namespace internal {
class Router;
}  // namespace internal

// What follows a call into its handler, and on into the calls that that makes.
// It is for Tandem's own components: distributed autograd's context is one.
class Baggage {
 public:
  virtual ~Baggage() = default;
  virtual uint64_t id() const = 0;  // Not zero.

  // The agent whose id that is. Another's calls do not carry it.
  virtual const internal::Router* router() const = 0;
};

// Gives the calling thread's calls that baggage, or none, while in scope. For
// Tandem's own components too.
class [[nodiscard]] BaggageScope {
 public:
  explicit BaggageScope(std::shared_ptr<Baggage> baggage);
  BaggageScope(const BaggageScope&) = delete;
  BaggageScope& operator=(const BaggageScope&) = delete;
  ~BaggageScope();

  static std::shared_ptr<Baggage> Current();

 private:
  const std::shared_ptr<Baggage> baggage_;
  const BaggageScope* const outer_;
};

namespace internal {

struct Hold;

struct Message {
  std::string body;
  std::vector<Storage> blobs;  // The elements of large tensors.
  std::vector<std::shared_ptr<Hold>> references;
};

// The way to one worker.
class BlobAllocator {
 public:
  virtual ~BlobAllocator() = default;
  virtual absl::StatusOr<Storage> NewBlob(size_t bytes) = 0;
};

// What a Writer and a Reader have in common.
class Cursor {
 public:
  // The rank at the other end.
  int peer() const { return peer_; }
  const std::shared_ptr<Baggage>& baggage() const { return baggage_; }

  void set_baggage(std::shared_ptr<Baggage> baggage) {
    baggage_ = std::move(baggage);
  }

  // The first error counts, and fails the call.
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

// Copies values into a message. Move-only and thread-compatible.
class Writer : public internal::Cursor {
 public:
  Writer(internal::BlobAllocator* outlet, int peer, size_t limit, bool is_reply,
         std::shared_ptr<Baggage> baggage)
      : Cursor(peer, std::move(baggage), {}),
        outlet_(outlet),
        limit_(limit),
        is_reply_(is_reply) {}

  template <typename... Ts>
  void Write(const Ts&... values) {
    (Codec<std::decay_t<const Ts>>::Write(*this, values), ...);
  }

  // The rest is for the codecs of codec.h.
  bool is_reply() const { return is_reply_; }
  template <typename T>
  void WritePlain(T value) {
    if (Take(sizeof(T))) {
      message_.body.append(reinterpret_cast<const char*>(&value), sizeof(T));
    }
  }
  void WriteText(std::string_view text);
  void WriteTensor(const Tensor& tensor);
  void WriteReference(const std::shared_ptr<internal::Hold>& hold);
  absl::StatusOr<internal::Message> Finish() &&;

 private:
  bool Take(size_t bytes);

  internal::BlobAllocator* outlet_;
  size_t limit_;
  size_t used_ = 0;
  bool is_reply_;
};

// Takes them out again. After an error it gives zeros. Thread-compatible.
class Reader : public internal::Cursor {
 public:
  Reader(internal::Message message, int peer, std::shared_ptr<Baggage> baggage)
      : Cursor(peer, std::move(baggage), std::move(message)) {}

  template <typename... Ts>
  void Read(Ts&... values) {
    (Codec<Ts>::Read(*this, values), ...);
  }

  // The rest is for the codecs of codec.h.
  template <typename T>
  T ReadPlain() {
    T value = {};
    ReadBytes(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }
  size_t ReadCount();  // Of things that each take a byte or more.
  std::string_view ReadText() { return ReadBytes(ReadCount()); }
  Tensor ReadTensor();
  std::shared_ptr<internal::Hold> ReadReference();

  // Its status; or an error, if something was not read.
  absl::Status Finish() const;

 private:
  std::string_view ReadBytes(size_t count);
  absl::StatusOr<Tensor> TryReadTensor();

  size_t position_ = 0;
  size_t next_blob_ = 0;
  size_t next_reference_ = 0;
};

}  // namespace tandem::c10d::rpc

#endif  // TANDEM_C10D_RPC_MESSAGE_H_
