// Loads the NCCL library.

#ifndef TANDEM_C10D_NCCL_LIBRARY_LIBRARY_H_
#define TANDEM_C10D_NCCL_LIBRARY_LIBRARY_H_

#include <nccl.h>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

// Applies the macro X to the name of every NCCL function that Tandem calls.
#define TANDEM_NCCL_FUNCTIONS(X) \
  X(ncclAllGather)               \
  X(ncclAllReduce)               \
  X(ncclBroadcast)               \
  X(ncclCommAbort)               \
  X(ncclCommDestroy)             \
  X(ncclCommFinalize)            \
  X(ncclCommGetAsyncError)       \
  X(ncclCommInitRankConfig)      \
  X(ncclGetErrorString)          \
  X(ncclGetLastError)            \
  X(ncclGetUniqueId)             \
  X(ncclGetVersion)              \
  X(ncclGroupEnd)                \
  X(ncclGroupStart)              \
  X(ncclRecv)                    \
  X(ncclReduce)                  \
  X(ncclReduceScatter)           \
  X(ncclSend)

namespace tandem::c10d::nccl {

// Pointers to NCCL's functions. The library is loaded at run time, so that a
// program can start on a machine without it.
struct Library {
  // Returns the library, which the first call loads and which lasts until exit.
  // Returns Unavailable if NCCL is missing or too old. Thread-safe.
  static absl::StatusOr<const Library*> Load();

  // Converts an NCCL result to a Status. ncclInProgress counts as OK.
  absl::Status Check(ncclResult_t result) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TANDEM_DECLARE(function) decltype(&::function) function = nullptr;
  TANDEM_NCCL_FUNCTIONS(TANDEM_DECLARE)
#undef TANDEM_DECLARE

  // Whether NCCL starts the kernels of a GPU's communicators in the order of
  // their launches, which lets them overlap without the risk of a deadlock.
  bool orders_launches = false;
};

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_LIBRARY_LIBRARY_H_
