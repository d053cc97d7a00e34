// The CUDA double's driver functions for loading and launching kernels. The
// double cannot run PTX, so a kernel's name says what it does: tandem_combine
// runs a host version of Tandem's kernel, `fault` faults, and any other does
// nothing. simulator.h describes the double.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <type_traits>
#include <utility>

#include "tandem/core/device/combine_kernel.h"
#include "tandem/core/dtype.h"
#include "tests/cuda_double/simulator.h"

namespace tandem::cuda_double {
namespace {

using internal::CombineParams;

constexpr std::string_view kCombineName = "tandem_combine";

// Returns the device address that is `offset` elements from the operand's
// first.
CUdeviceptr AddressOf(const CombineParams::Operand& operand, int64_t offset) {
  return reinterpret_cast<CUdeviceptr>(operand.data) +
         offset * SizeOf(static_cast<DType>(operand.type));
}

// Returns the memory that `operand` spans, from its lowest element to the end
// of its highest.
MemoryRange RangeOf(const CombineParams::Operand& operand,
                    const CombineParams& params) {
  int64_t lowest = 0;
  int64_t highest = 0;
  for (int dim = 0; dim < params.ndim; ++dim) {
    const int64_t reach = (params.shape[dim] - 1) * operand.strides[dim];
    (reach < 0 ? lowest : highest) += reach;
  }
  return {AddressOf(operand, lowest),
          AddressOf(operand, highest + 1) - AddressOf(operand, lowest)};
}

// Loads and stores elements of simulated GPU memory for CombineAt. At an
// address that a kernel cannot reach it sets `has_faulted`, and accesses
// nothing more.
struct GlobalMemory {
  // Calls `visit` with a reference to one element, in the operand's type.
  template <typename F>
  void Visit(const CombineParams::Operand& operand, int64_t offset, F visit) {
    std::byte* const element = LocateForKernel(AddressOf(operand, offset));
    has_faulted |= element == nullptr;
    if (has_faulted) return;
    VisitDType(static_cast<DType>(operand.type),
               [&]<typename E>(std::type_identity<E>) {
                 visit(*reinterpret_cast<E*>(element));
               });
  }

  template <typename T>
  T Load(const CombineParams::Operand& from, int64_t offset) {
    T value = 0;
    Visit(from, offset, [&](auto element) { value = ValueOf<T>(element); });
    return value;
  }

  template <typename T>
  void Store(const CombineParams::Operand& to, int64_t offset, T value) {
    Visit(to, offset,
          [&]<typename E>(E& element) { element = ValueOf<E>(value); });
  }

  bool has_faulted = false;
};

// Returns the queue entry that runs tandem_combine with `params`.
Work MakeCombineWork(const CombineParams& params) {
  Work work = {.accessed_ranges = {RangeOf(params.out, params)}};
  for (int i = 0; i < params.num_terms; ++i) {
    work.accessed_ranges.push_back(RangeOf(params.terms[i], params));
  }
  if (params.averaged_rows > 0) {
    const CombineParams::Operand& rows = params.terms[0];
    work.accessed_ranges.push_back(
        {AddressOf(rows, 0),
         AddressOf(rows, params.averaged_rows * params.count) -
             AddressOf(rows, 0)});
  }
  work.run = [params] {
    GlobalMemory memory;
    // Go backwards, to expose code that relies on an order: a GPU promises
    // none.
    for (int64_t index = params.count; index-- > 0;) {
      CombineAt(params, index, memory);
    }
    return memory.has_faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
  };
  return work;
}

// Loads `kernel` onto the GPU, unless that has been done.
CUresult Load(ApiCall& call, CUfunc_st& kernel) {
  if (kernel.loaded) return CUDA_SUCCESS;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.WaitForDevice());
  kernel.loaded = true;
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (std::getenv("CUDA_DISABLE_PTX_JIT") != nullptr) {
    return CUDA_ERROR_JIT_COMPILATION_DISABLED;
  }
  // A module is just a pointer to its PTX text.
  *module = static_cast<CUmodule>(const_cast<void*>(image));
  ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  return call.WaitForDevice();
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module,
                             const char* name) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  if (std::strstr(reinterpret_cast<const char*>(module), name) == nullptr) {
    return CUDA_ERROR_NOT_FOUND;
  }
  *function = &call.context()->kernels.emplace_back(name);
  return CUDA_SUCCESS;
}

CUresult cuFuncLoad(CUfunction function) {
  ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  return Load(call, *function);
}

// For tests: returns whether tandem_combine is loaded on GPU 0.
bool TandemDoubleKernelIsLoaded() {
  const ApiCall call;
  return std::ranges::any_of(
      call.simulator.contexts[0].kernels, [](const CUfunc_st& kernel) {
        return kernel.loaded && kernel.name == kCombineName;
      });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x,
                        unsigned /*grid_y*/, unsigned /*grid_z*/,
                        unsigned block_x, unsigned /*block_y*/,
                        unsigned /*block_z*/, unsigned /*shared_bytes*/,
                        CUstream stream, void** parameters, void** /*extra*/) {
  ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  if (grid_x == 0 || block_x == 0 || block_x > 1024) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  TANDEM_DOUBLE_RETURN_IF_ERROR(Load(call, *function));
  Work work;
  if (function->name == kCombineName) {
    work = MakeCombineWork(*static_cast<const CombineParams*>(parameters[0]));
  } else if (function->name == "fault") {
    work.run = [] { return CUDA_ERROR_LAUNCH_FAILED; };
  }
  return call.Enqueue(call.Resolve(stream), std::move(work));
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tandem::cuda_double
