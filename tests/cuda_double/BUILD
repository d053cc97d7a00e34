load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tools/build:defs.bzl", "tandem_library")

# Stands in for the CUDA driver when this folder is on LD_LIBRARY_PATH. A pass on it is not a pass
# on a GPU. machine.h says what it models.
cc_binary(
    name = "libcuda.so.1",
    testonly = True,
    srcs = [
        "contexts.cc",
        "graphs.cc",
        "kernels.cc",
        "machine.cc",
        "machine.h",
        "memory.cc",
        "streams.cc",
    ],
    copts = [
        "-std=c++20",
        "-fPIC",
        # LeakSanitizer crashes on the thread-local blocks that a loaded library gets otherwise.
        "-ftls-model=initial-exec",
    ],
    linkopts = [
        "-pthread",
        "-Wl,-soname,libcuda.so.1",
    ],
    linkshared = True,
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
