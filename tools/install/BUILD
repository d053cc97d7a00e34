load("@cuda//:defs.bzl", "HAS_NCCL", "HAS_TOOLKIT")
load("@rules_cc//cc:defs.bzl", "cc_library")
load(":prefix.bzl", "cxx_prefix")

# Installs Tandem for builds that do not use Bazel. //:install is its public name.
# buildifier: disable=native-sh-binary
sh_binary(
    name = "install",
    srcs = ["install.sh"],
    data = [
        "TandemConfig.cmake",
        "TandemConfigVersion.cmake",
        "tandem.pc",
        "third_party_notices",
        ":cxx_prefix",
        "//capi:libtandem.so.1",
        "//capi:tandem.h",
        "//tools/launch",
        "//tools/store_server",
    ],
    visibility = ["//:internal"],
)

cxx_prefix(
    name = "cxx_prefix",
    parts = {
        ":allocator_part": "allocator",
        ":autograd_part": "autograd",
        ":c10d_part": "c10d",
    },
)

# The libraries behind Tandem::allocator, Tandem::c10d and Tandem::autograd.
cc_library(
    name = "allocator_part",
    deps = ["//allocator"] + (["//core/cuda"] if HAS_TOOLKIT else []),
)

cc_library(
    name = "c10d_part",
    deps = [
        ":allocator_part",
        "//c10d",
        "//c10d/rpc",
        "//core:dlpack",
        "//core/kernels",
    ] + (["//c10d/nccl"] if HAS_NCCL else []),
)

cc_library(
    name = "autograd_part",
    deps = [
        ":c10d_part",
        "//autograd",
        "//autograd/ddp",
        "//autograd/ddp:checkpoint_folder",
        "//autograd/ddp:elastic_trainer",
        "//autograd/distributed",
        "//autograd/engine",
        "//core:safetensors",
        "//core/kernels:vectors",
    ],
)
