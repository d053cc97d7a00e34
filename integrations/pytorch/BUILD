# The Python package. pip builds it, through setup.py at the top of the repository, because its
# extension must be compiled against the user's own PyTorch. Bazel builds only the parts below.

load("//tools/build:defs.bzl", "tandem_library")

# The part of the CUDA pluggable allocator that needs no PyTorch, for the GPU tests.
tandem_library(
    name = "block_table",
    srcs = ["native/cuda/block_table.cc"],
    hdrs = ["native/cuda/block_table.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [":owned"],
)

# Owners of the C ABI's handles.
tandem_library(
    name = "owned",
    hdrs = ["native/owned.h"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//capi"],
)
