load("//tools/build:defs.bzl", "tandem_benchmark", "tandem_library", "tandem_test", "tandem_test_library")

# All of single-process autograd: ":variable" and MatMul. Only this target links oneDNN.
tandem_library(
    name = "autograd",
    srcs = [
        "ops/gemm.cc",
        "ops/gemm_resources.cc",
        "ops/matmul.cc",
    ],
    hdrs = [
        "autograd.h",
        "matmul.h",
    ],
    implementation_deps = [
        ":op_context",
        ":variable_private",
        "//core",
        "//core:core_private",
        "//core/kernels",
        "//core/kernels:kernels_private",
        "//core/os:limits",
        "@com_google_absl//absl/status:statusor",
        "@onednn",
    ],
    private_hdrs = [
        "ops/gemm.h",
        "ops/gemm_resources.h",
    ],
    visibility = ["//visibility:public"],
    deps = [":variable"],
)

# Variables, backward passes, optimizers, and every operation except MatMul.
tandem_library(
    name = "variable",
    srcs = [
        "graph/backward.cc",
        "graph/checkpoint.cc",
        "graph/function.cc",
        "graph/gradient_sum.cc",
        "graph/leaf.cc",
        "graph/padding.cc",
        "graph/saved_value.cc",
        "graph/variable.cc",
        "ops/activations.cc",
        "ops/arithmetic.cc",
        "ops/grad_check.cc",
        "ops/lookups.cc",
        "ops/numbers.cc",
        "ops/operation.cc",
        "ops/reductions.cc",
        "ops/shapes.cc",
        "optim/optimizers.cc",
        "optim/shared_memory.cc",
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
        ":op_context",
        "//core:core_private",
        "//core/kernels",
        "//core/kernels:kernels_private",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/container:inlined_vector",
    ],
    private_hdrs = [
        "ops/elementwise.h",
        "graph/first_error.h",
        "graph/gradient_sum.h",
        "graph/leaf.h",
        "ops/operation.h",
        "graph/padding.h",
        "graph/roots.h",
        "graph/saved_value.h",
        "optim/shared_memory.h",
        "graph/variable_access.h",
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

# Allocates and copies tensors on a stream. It is apart so that the reducer can use it without Variables.
tandem_library(
    name = "op_context",
    srcs = ["ops/op_context.cc"],
    hdrs = ["ops/op_context.h"],
    visibility = ["//autograd:__subpackages__"],
    deps = [
        "//core",
        "//core/kernels",
        "//core/kernels:kernels_private",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

# The overhead of one node, forward and backward.
tandem_benchmark(
    name = "chain_benchmark",
    srcs = [
        "benchmark/chain_benchmark.cc",
        "benchmark/method.h",
    ],
    deps = [":variable"],
)

# Tensors and functions for every test of Variables.
tandem_test_library(
    name = "testing",
    hdrs = ["testing/helpers.h"],
    visibility = ["//:internal"],
    deps = [
        ":op_context",
        ":variable",
        "//tests/harness:matchers",
    ],
)

# Backward passes, operations and optimizers, in one process.
tandem_test(
    name = "autograd_test",
    srcs = [
        "graph/backward_test.cc",
        "graph/failed_variable_test.cc",
        "graph/long_lists_test.cc",
        "ops/ops_test.cc",
        "ops/special_values_test.cc",
        "optim/shared_memory_test.cc",
    ],
    deps = [
        ":autograd",
        ":testing",
        "//allocator",
        "@com_google_googletest//:gtest_main",
    ],
)
