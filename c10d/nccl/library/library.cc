#include "tandem/c10d/nccl/library/library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <memory>
#include <string_view>

#include "tandem/core/status.h"
#include "tandem/core/threading/exit_delay.h"

namespace tandem::c10d::nccl {
namespace {

// The variable that makes NCCL order its launches, and the first version that
// has it. NCCL offers no other way to ask for that. The launcher sets it, since
// setenv would not be safe here, among running threads.
constexpr char kOrderVariable[] = "NCCL_LAUNCH_ORDER_IMPLICIT";
constexpr int kFirstVersionWithOrder = NCCL_VERSION(2, 26, 0);

// Loads libnccl and looks up every function in TANDEM_NCCL_FUNCTIONS.
absl::StatusOr<const Library*> OpenLibrary() {
  void* file = dlopen("libnccl.so.2", RTLD_NOW);
  if (file == nullptr) {
    return Unavailable("NCCL is not installed, or not on LD_LIBRARY_PATH (%s)",
                       dlerror());
  }
  auto library = std::make_unique<Library>();
  const char* missing = nullptr;
  const auto find = [&]<typename F>(F& function, const char* symbol) {
    function = reinterpret_cast<F>(dlsym(file, symbol));
    if (function == nullptr) missing = symbol;
  };
#define TANDEM_FIND(function) find(library->function, #function);
  TANDEM_NCCL_FUNCTIONS(TANDEM_FIND)
#undef TANDEM_FIND
  if (missing != nullptr) {
    return Unavailable("NCCL is too old: it lacks %s", missing);
  }
  int version = 0;
  library->ncclGetVersion(&version);
  const char* const order = std::getenv(kOrderVariable);
  library->orders_launches = version >= kFirstVersionWithOrder &&
                             order != nullptr && std::string_view(order) == "1";
  ExitDelay::RegisterHandler();  // For the teardown of communicators.
  return library.release();
}

}  // namespace

absl::StatusOr<const Library*> Library::Load() {
  static const auto& library =
      *new absl::StatusOr<const Library*>(OpenLibrary());
  return library;
}

absl::Status Library::Check(ncclResult_t result) const {
  if (result == ncclSuccess || result == ncclInProgress) {
    return absl::OkStatus();
  }
  const absl::StatusCode code =
      result == ncclRemoteError || result == ncclSystemError
          ? absl::StatusCode::kUnavailable
      : result == ncclInvalidUsage ? absl::StatusCode::kFailedPrecondition
                                   : absl::StatusCode::kInternal;
  return {code,
          absl::StrFormat(
              "NCCL failed with %s; its last message in this process was: %s",
              ncclGetErrorString(result), ncclGetLastError(nullptr))};
}

}  // namespace tandem::c10d::nccl
