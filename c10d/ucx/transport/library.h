#ifndef TANDEM_C10D_UCX_TRANSPORT_LIBRARY_H_
#define TANDEM_C10D_UCX_TRANSPORT_LIBRARY_H_

#include <ucp/api/ucp.h>

#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

// The functions of UCX that Tandem calls.
#define TANDEM_UCX_FUNCTIONS(X) \
  X(ucp_cleanup)                \
  X(ucp_config_modify)          \
  X(ucp_config_read)            \
  X(ucp_config_release)         \
  X(ucp_ep_close_nbx)           \
  X(ucp_ep_create)              \
  X(ucp_ep_flush_nbx)           \
  X(ucp_init_version)           \
  X(ucp_request_cancel)         \
  X(ucp_request_check_status)   \
  X(ucp_request_free)           \
  X(ucp_tag_recv_nbx)           \
  X(ucp_tag_send_sync_nbx)      \
  X(ucp_tag_send_nbx)           \
  X(ucp_worker_arm)             \
  X(ucp_worker_create)          \
  X(ucp_worker_destroy)         \
  X(ucp_worker_get_address)     \
  X(ucp_worker_get_efd)         \
  X(ucp_worker_progress)        \
  X(ucp_worker_release_address) \
  X(ucs_status_string)

namespace tandem::c10d::ucx {

// UCX, loaded at run time, so that a program which never uses it does not need
// it.
//
// Immutable.
struct Library {
  // Loads the library unless that has been done. It is never unloaded.
  static absl::StatusOr<const Library*> Load();

  // Returns OK for UCS_OK, and otherwise an error that says "UCX cannot
  // `action`", and why.
  absl::Status Check(ucs_status_t result, std::string_view action) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses): `function` is a member's name.
#define TANDEM_DECLARE(function) decltype(&::function) function = nullptr;
  TANDEM_UCX_FUNCTIONS(TANDEM_DECLARE)
#undef TANDEM_DECLARE
};

}  // namespace tandem::c10d::ucx

#endif  // TANDEM_C10D_UCX_TRANSPORT_LIBRARY_H_
