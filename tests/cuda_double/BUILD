load("//tools/build:defs.bzl", "tandem_double", "tandem_library")

# Stands in for the CUDA driver when this folder is on LD_LIBRARY_PATH. A pass on it is not a pass
# on a GPU. machine.h says what it models.
tandem_double(
    name = "libcuda.so.1",
    srcs = [
        "contexts.cc",
        "graphs.cc",
        "kernels.cc",
        "machine.cc",
        "machine.h",
        "memory.cc",
        "streams.cc",
    ],
    visibility = ["//:internal"],
    deps = [
        "//core:elements",
        "@cuda//:headers",
    ],
)

# The few calls of the CUDA runtime that the benchmark makes.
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
