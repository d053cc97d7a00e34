#include "tandem/core/cuda/driver/driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <string>

#include "tandem/core/status.h"

namespace tandem::cuda {
namespace {

// The CUresults, such as an illegal address (700), after which every call in
// the context fails until the process ends.
constexpr auto kStickyErrors = std::to_array<int>(
    {214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911});

// Opens the driver's library, finds its functions and calls cuInit. Every
// failure is Unavailable, with a message that says what is missing.
absl::StatusOr<Driver> LoadAndInitialize() {
  void* library = dlopen(kDriverLibrary, RTLD_NOW);
  if (library == nullptr) {
    return Unavailable("no NVIDIA driver is installed (%s)", dlerror());
  }
  Driver driver;
  const char* missing = nullptr;
  const auto find = [&]<typename F>(F& function, const char* symbol) {
    function = reinterpret_cast<F>(dlsym(library, symbol));
    if (function == nullptr) missing = symbol;
  };
#define TANDEM_FIND(function) \
  find(driver.function, TANDEM_CUDA_SYMBOL(function));
  TANDEM_CUDA_FUNCTIONS(TANDEM_FIND)
#undef TANDEM_FIND
  if (missing != nullptr) {
    return Unavailable("the NVIDIA driver is too old: it lacks %s", missing);
  }
  find(driver.load_function, TANDEM_CUDA_SYMBOL(cuFuncLoad));

  CUresult result = driver.cuInit(0);
  if (result == CUDA_SUCCESS) {
    result = driver.cuDeviceGetCount(&driver.device_count);
  }
  switch (result) {
    case CUDA_SUCCESS:
      return driver;
    case CUDA_ERROR_STUB_LIBRARY:
      return Unavailable("%s is the toolkit's stub, not a driver",
                         kDriverLibrary);
    case CUDA_ERROR_NO_DEVICE:
      return Unavailable("the driver sees no GPU; check CUDA_VISIBLE_DEVICES");
    default:
      return Unavailable("%s", driver.Error(result, "cuInit").message());
  }
}

}  // namespace

absl::StatusOr<const Driver*> Driver::Load() {
  // Never destroyed, so that it outlives any static object that uses it.
  static const auto& driver = *[] {
    auto* loaded = new absl::StatusOr<Driver>;
    *loaded = LoadAndInitialize();
    return loaded;
  }();
  if (!driver.ok()) return Annotate(driver.status(), "CUDA cannot be used");
  TANDEM_RETURN_IF_ERROR(driver->stamp.Check("the CUDA driver"));
  return &*driver;
}

absl::Status Driver::Error(CUresult result, std::string_view call) const {
  const char* name = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "an unknown error";
  const std::string message =
      absl::StrFormat("%s failed with %s (%d)", call, name, int{result});
  if (std::ranges::count(kStickyErrors, result) > 0) {
    return absl::InternalError(
        message +
        ", perhaps from earlier work; the GPU is unusable until the process "
        "restarts");
  }
  if (result >= CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED &&
      result <= CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD) {
    return absl::FailedPreconditionError(message);
  }
  switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
      return absl::ResourceExhaustedError(message);
    case CUDA_ERROR_INVALID_VALUE:
    case CUDA_ERROR_INVALID_HANDLE:
      return absl::InvalidArgumentError(message);
    case CUDA_ERROR_NOT_SUPPORTED:
      return absl::UnimplementedError(message);
    default:
      return absl::InternalError(message);
  }
}

}  // namespace tandem::cuda
