load("@rules_cc//cc:defs.bzl", "cc_binary")

# Stands in for NCCL when this folder and the CUDA double's are on LD_LIBRARY_PATH. A pass on it is
# not a pass on a GPU. api.cc says what it models.
cc_binary(
    name = "libnccl.so.2",
    testonly = True,
    srcs = [
        "api.cc",
        "fabric.cc",
        "fabric.h",
        "kernel.cc",
        "kernel.h",
    ],
    copts = [
        "-std=c++20",
        "-fPIC",
        # LeakSanitizer crashes on the thread-local blocks that a loaded library gets otherwise.
        "-ftls-model=initial-exec",
    ],
    linkopts = [
        "-ldl",
        "-pthread",
        "-Wl,-soname,libnccl.so.2",
    ],
    linkshared = True,
    visibility = ["//:internal"],
    deps = ["@cuda//:nccl_headers"],
)
