load("//tools/build:defs.bzl", "tandem_benchmark", "tandem_library", "tandem_test", "tandem_test_library")

# Variables, their operations and optimizers. Only this target links oneDNN.
tandem_library(
    name = "autograd",
    srcs = [
        "gemm.cc",
        "matmul.cc",
    ],
    hdrs = [
        "autograd.h",
        "gemm.h",
        "matmul.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":variable",
        "//core",
        "//core/kernels",
        "@com_google_absl//absl/status:statusor",
        "@onednn",
    ],
)

# All of that but MatMul.
tandem_library(
    name = "variable",
    srcs = [
        "activations.cc",
        "arithmetic.cc",
        "backward.cc",
        "checkpoint.cc",
        "function.cc",
        "grad_check.cc",
        "gradient_sum.cc",
        "leaf.cc",
        "lookups.cc",
        "operation.cc",
        "optimizers.cc",
        "reductions.cc",
        "saved.cc",
        "shapes.cc",
        "variable.cc",
    ],
    hdrs = [
        "backward.h",
        "checkpoint.h",
        "elementwise.h",
        "function.h",
        "grad_check.h",
        "gradient_sum.h",
        "leaf.h",
        "operation.h",
        "ops.h",
        "optimizers.h",
        "saved.h",
        "scopes.h",
        "variable.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":place",
        "//autograd/engine",
        "//core",
        "//core/kernels",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/container:inlined_vector",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

tandem_library(
    name = "place",
    srcs = ["place.cc"],
    hdrs = ["place.h"],
    visibility = ["//autograd:__subpackages__"],
    deps = [
        "//core",
        "//core/kernels",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

tandem_benchmark(
    name = "chain_benchmark",
    srcs = [
        "benchmark_method.h",
        "chain_benchmark.cc",
    ],
    deps = [":variable"],
)

tandem_test_library(
    name = "testing",
    hdrs = ["testing.h"],
    visibility = ["//:internal"],
    deps = [
        ":place",
        ":variable",
        "//tests/harness:matchers",
    ],
)

tandem_test(
    name = "autograd_test",
    srcs = [
        "backward_test.cc",
        "ops_test.cc",
    ],
    deps = [
        ":autograd",
        ":testing",
        "//allocator",
        "@com_google_googletest//:gtest_main",
    ],
)
