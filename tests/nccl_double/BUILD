load("//tools/build:defs.bzl", "tandem_double")

# Stands in for NCCL when this folder and the CUDA double's are on LD_LIBRARY_PATH. A pass on it is
# not a pass on a GPU. api.cc says what it models.
tandem_double(
    name = "libnccl.so.2",
    srcs = [
        "api.cc",
        "fabric.cc",
        "fabric.h",
        "kernel.cc",
        "kernel.h",
    ],
    linkopts = ["-ldl"],
    visibility = ["//:internal"],
    deps = ["@cuda//:nccl_headers"],
)
