load("//tools/build:defs.bzl", "tandem_double", "tandem_library")

# A fake CUDA driver, which replaces the real one when this folder is on LD_LIBRARY_PATH. A test
# that passes on it has not passed on a GPU. simulator.h says what it models.
tandem_double(
    name = "libcuda.so.1",
    srcs = [
        "contexts.cc",
        "graphs.cc",
        "kernels.cc",
        "memory.cc",
        "simulator.cc",
        "simulator.h",
        "streams.cc",
    ],
    visibility = ["//:internal"],
    deps = [
        "//core:elements",
        "@cuda//:headers",
    ],
)

# The few functions of the CUDA runtime that the GPU benchmark calls, on top of the fake driver.
tandem_library(
    name = "runtime",
    testonly = True,
    srcs = ["runtime.cc"],
    visibility = ["//:internal"],
    deps = [
        "//core/cuda:internals",
        "@cuda//:headers",
    ],
)
