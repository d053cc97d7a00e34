load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

# Variables, their operations and optimizers. Only this target links oneDNN.
tandem_library(
    name = "autograd",
    srcs = [
        "cross_entropy.cc",
        "gemm.cc",
        "ops.cc",
        "sgd.cc",
    ],
    hdrs = [
        "autograd.h",
        "gemm.h",
        "ops.h",
        "sgd.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":variable",
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@onednn",
    ],
)

tandem_library(
    name = "variable",
    srcs = [
        "leaf.cc",
        "math.cc",
        "variable.cc",
    ],
    hdrs = [
        "leaf.h",
        "math.h",
        "operation.h",
        "tensor_gradient.h",
        "variable.h",
    ],
    visibility = ["//autograd:__subpackages__"],
    deps = [
        "//autograd/engine",
        "//core",
        "//core/kernels",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/functional:any_invocable",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

tandem_test(
    name = "autograd_test",
    srcs = ["autograd_test.cc"],
    deps = [
        ":autograd",
        "//allocator",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)
