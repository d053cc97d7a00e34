load("@cuda//:defs.bzl", "HAS_NCCL", "HAS_TOOLKIT")
load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//tools/build:defs.bzl", "tandem_library")

# The C ABI as a static library, for a program that Bazel builds.
tandem_library(
    name = "capi",
    srcs = [
        "bindings/boundary.cc",
        "bindings/callback_store.cc",
        "bindings/futures.cc",
        "bindings/groups.cc",
        "bindings/memory.cc",
        "bindings/operations.cc",
        "bindings/stores.cc",
    ],
    implementation_deps = [
        ":cuda" if HAS_TOOLKIT else ":no_cuda",
        ":nccl" if HAS_NCCL else ":no_nccl",
        "//allocator",
        "//c10d:without_gloo",
        "//core:core_private",
        "//core/os:back_off",
        "@com_google_absl//absl/container:inlined_vector",
    ],
    private_hdrs = [
        "bindings/boundary.h",
        "bindings/callback_store.h",
    ],
    visibility = ["//:internal"],
    deps = [":header"],
    alwayslink = True,
)

# <tandem/tandem.h>, without the library.
cc_library(
    name = "header",
    hdrs = ["tandem.h"],
    include_prefix = "tandem",
    visibility = ["//:internal"],
)

exports_files(
    [
        "abi/abi.txt",
        "tandem.h",
    ],
    visibility = ["//:internal"],
)

# The implementations of gpu/gpu.h: with CUDA and NCCL, and without.
[
    tandem_library(
        name = name,
        srcs = ["gpu/{}.cc".format(name)],
        hdrs = ["gpu/gpu.h"],
        deps = deps + ["//c10d:backend"],
    )
    for name, deps in {
        "cuda": ["//core/cuda"],
        "nccl": ["//c10d/nccl"],
        "no_cuda": [],
        "no_nccl": [],
    }.items()
]

# The shared library. Its file has the name that programs look for, which is its soname.
cc_binary(
    name = "libtandem.so.1",
    additional_linker_inputs = ["abi/exports.lds"],
    linkopts = [
        "-Wl,-soname,libtandem.so.1",
        "-Wl,--version-script,$(location abi/exports.lds)",
        "-Wl,-z,defs",
        # The library's threads and its handlers for fork and exit would outlive a dlclose.
        "-Wl,-z,nodelete",
    ],
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = [
        ":capi",
        "//third_party:embedded_abseil",
        "//third_party:embedded_highway",
    ],
)
