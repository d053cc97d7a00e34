#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_OWNED_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_OWNED_H_

#include <memory>

#include "tandem/tandem.h"

namespace tandem::pytorch {

// Releases any handle of the C ABI.
struct Release {
  void operator()(tandem_allocator* it) const { tandem_allocator_release(it); }
  void operator()(tandem_block* it) const { tandem_block_free(it); }
  void operator()(tandem_bytes* it) const { tandem_bytes_free(it); }
  void operator()(tandem_error* it) const { tandem_error_free(it); }
  void operator()(tandem_future* it) const { tandem_future_release(it); }
  void operator()(tandem_group* it) const { tandem_group_release(it); }
  void operator()(tandem_store* it) const { tandem_store_release(it); }
  void operator()(tandem_stream* it) const { tandem_stream_release(it); }
};

// The owner of a handle of the C ABI.
template <typename Handle>
using Owned = std::unique_ptr<Handle, Release>;

// Lets a C function put its result into an Owned, as C++23's std::out_ptr does:
// `tandem_group_create(&options, Out(group))`. The owner has the result once
// the full expression has ended.
template <typename Handle>
class Out {
 public:
  explicit Out(Owned<Handle>& owner) : owner_(owner) {}
  Out(const Out&) = delete;
  Out& operator=(const Out&) = delete;
  ~Out() { owner_.reset(result_); }

  // NOLINTNEXTLINE(google-explicit-constructor): it stands for that pointer.
  operator Handle**() { return &result_; }

 private:
  Owned<Handle>& owner_;
  Handle* result_ = nullptr;
};

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_OWNED_H_
