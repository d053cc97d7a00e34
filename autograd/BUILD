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
        "matmul.h",
    ],
    implementation_deps = [
        ":place",
        ":variable_private",
        "//core",
        "//core:core_private",
        "//core/kernels",
        "//core/kernels:kernels_private",
        "@com_google_absl//absl/status:statusor",
        "@onednn",
    ],
    private_hdrs = ["gemm.h"],
    visibility = ["//visibility:public"],
    deps = [":variable"],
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
        "function.h",
        "grad_check.h",
        "ops.h",
        "optimizers.h",
        "scopes.h",
        "variable.h",
    ],
    friends = [
        "//autograd/ddp:__pkg__",
        "//autograd/distributed:__pkg__",
    ],
    implementation_deps = [
        ":place",
        "//core:core_private",
        "//core/kernels",
        "//core/kernels:kernels_private",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/container:inlined_vector",
    ],
    private_hdrs = [
        "elementwise.h",
        "gradient_sum.h",
        "leaf.h",
        "operation.h",
        "saved.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//autograd/engine",
        "//core",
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
