// A store made of callbacks that forward to another store, for tests.

#ifndef TANDEM_TESTS_CAPI_FORWARDING_STORE_H_
#define TANDEM_TESTS_CAPI_FORWARDING_STORE_H_

#include "tandem/tests/capi/c_handles.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::test {

inline tandem_store* Inner(void* context) {
  return static_cast<tandem_store*>(context);
}

// Returns callbacks that forward to `inner`, and that release it.
inline tandem_store_callbacks ForwardingTo(tandem_store* inner) {
  tandem_store_callbacks callbacks = {sizeof callbacks, inner};
  callbacks.set = [](void* it, auto... arguments) {
    return tandem_store_set(Inner(it), arguments...);
  };
  callbacks.get = [](void* it, const char* key, tandem_bytes** value) {
    Owned<tandem_error> error(tandem_store_get(Inner(it), key, 0, value));
    const bool is_missing =
        tandem_error_code(error.get()) == TANDEM_DEADLINE_EXCEEDED;
    return is_missing ? nullptr : error.release();
  };
  callbacks.add = [](void* it, auto... arguments) {
    return tandem_store_add(Inner(it), arguments...);
  };
  callbacks.append = [](void* it, auto... arguments) {
    return tandem_store_append(Inner(it), arguments...);
  };
  callbacks.compare_set = [](void* it, auto... arguments) {
    return tandem_store_compare_set(Inner(it), arguments...);
  };
  callbacks.remove = [](void* it, auto... arguments) {
    return tandem_store_remove(Inner(it), arguments...);
  };
  callbacks.release = [](void* it) { tandem_store_release(Inner(it)); };
  return callbacks;
}

// Connects to the server at `port` through callbacks.
inline Owned<tandem_store> ConnectThroughCallbacks(int port) {
  tandem_store* inner = nullptr;
  EXPECT_OK(StatusOf(tandem_store_connect("127.0.0.1", port, 60'000, &inner)));
  const tandem_store_callbacks callbacks = ForwardingTo(inner);
  Owned<tandem_store> store;
  EXPECT_OK(StatusOf(tandem_store_from_callbacks(&callbacks, Out(store))));
  return store;
}

}  // namespace tandem::test

#endif  // TANDEM_TESTS_CAPI_FORWARDING_STORE_H_
