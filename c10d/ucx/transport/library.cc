#include "tandem/c10d/ucx/transport/library.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <csignal>
#include <memory>
#include <mutex>

#include "tandem/core/status.h"

namespace tandem::c10d::ucx {
namespace {

// Calls dlopen, and undoes what UCX does to the program's signals as it loads:
// it takes over those of a crash, and makes SIGHUP switch its logging on
// instead of ending the process.
void* OpenAndKeepSignals(const char* name) {
  constexpr std::array kSignals = {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
  std::array<struct sigaction, kSignals.size()> actions;
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &actions[i]);
  }
  void* const file = dlopen(name, RTLD_NOW);
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], &actions[i], nullptr);
  }
  return file;
}

// Loads libucp and looks up every function in TANDEM_UCX_FUNCTIONS.
absl::StatusOr<const Library*> OpenLibrary() {
  void* const file = OpenAndKeepSignals("libucp.so.0");
  if (file == nullptr) {
    return Unavailable("UCX is not installed, or not on LD_LIBRARY_PATH (%s)",
                       dlerror());
  }
  auto library = std::make_unique<Library>();
  const char* missing = nullptr;
  const auto find = [&]<typename F>(F& function, const char* symbol) {
    function = reinterpret_cast<F>(dlsym(file, symbol));
    if (function == nullptr) missing = symbol;
  };
#define TANDEM_FIND(function) find(library->function, #function);
  TANDEM_UCX_FUNCTIONS(TANDEM_FIND)
#undef TANDEM_FIND
  if (missing != nullptr) {
    return Unavailable("UCX is too old: it lacks %s", missing);
  }
  return library.release();
}

}  // namespace

absl::StatusOr<const Library*> Library::Load() {
  // A failure is not kept, since it may be for want of a descriptor.
  static constinit std::atomic<const Library*> loaded = nullptr;
  static constinit std::mutex mutex;
  if (loaded.load() != nullptr) return loaded.load();
  const std::scoped_lock lock(mutex);
  if (loaded.load() == nullptr) {
    TANDEM_ASSIGN_OR_RETURN(loaded, OpenLibrary());
  }
  return loaded.load();
}

absl::Status Library::Check(ucs_status_t result,
                            std::string_view action) const {
  if (result == UCS_OK) return absl::OkStatus();
  const bool is_short =
      result == UCS_ERR_NO_MEMORY || result == UCS_ERR_EXCEEDS_LIMIT;
  return {
      is_short ? absl::StatusCode::kResourceExhausted
               : absl::StatusCode::kUnavailable,
      absl::StrFormat("UCX cannot %s: %s", action, ucs_status_string(result))};
}

}  // namespace tandem::c10d::ucx
