load("//tools/build:defs.bzl", "tandem_benchmark", "tandem_library", "tandem_test", "tandem_test_library")

# All of single-process autograd: ":variable", MatMul and the layers. Only this target links oneDNN.
tandem_library(
    name = "autograd",
    srcs = [
        "nn/attention.cc",
        "nn/dropout.cc",
        "nn/gelu_tanh.cc",
        "nn/generator.cc",
        "nn/linear.cc",
        "nn/linear_cross_entropy.cc",
        "nn/named_parameters.cc",
        "nn/normalization.cc",
        "ops/gemm.cc",
        "ops/matmul.cc",
        "ops/sgemm.cc",
    ],
    hdrs = [
        "autograd.h",
        "generator.h",
        "matmul.h",
        "named_parameters.h",
        "nn.h",
    ],
    implementation_deps = [
        ":op_context",
        ":variable_private",
        "//core",
        "//core:core_private",
        "//core/kernels",
        "//core/kernels:kernels_private",
        "//core/kernels:nn",
        "//core/os:limits",
        "@com_google_absl//absl/status:statusor",
        "@onednn",
    ],
    private_hdrs = [
        "nn/dropout.h",
        "ops/gemm.h",
        "ops/sgemm.h",
    ],
    visibility = ["//visibility:public"],
    deps = [":variable"],
)

# Variables, backward passes, optimizers, and the operations of ops.h.
tandem_library(
    name = "variable",
    srcs = [
        "graph/backward.cc",
        "graph/checkpoint.cc",
        "graph/deferred_gradient.cc",
        "graph/function.cc",
        "graph/gradient_sum.cc",
        "graph/leaf.cc",
        "graph/saved_value.cc",
        "graph/variable.cc",
        "ops/activations.cc",
        "ops/arithmetic.cc",
        "ops/cross_entropy.cc",
        "ops/fused.cc",
        "ops/fused_node.cc",
        "ops/grad_check.cc",
        "ops/lookups.cc",
        "ops/numbers.cc",
        "ops/operation.cc",
        "ops/reductions.cc",
        "ops/shapes.cc",
        "ops/softmax.cc",
        "optim/adam.cc",
        "optim/gradient_norm.cc",
        "optim/optimizer.cc",
        "optim/sgd.cc",
        "optim/shared_memory.cc",
    ],
    hdrs = [
        "backward.h",
        "checkpoint.h",
        "function.h",
        "fused.h",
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
        "//core/kernels:nn",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/container:inlined_vector",
        "@com_google_absl//absl/functional:function_ref",
    ],
    private_hdrs = [
        "ops/elementwise.h",
        "graph/first_error.h",
        "graph/gradient_sum.h",
        "graph/leaf.h",
        "ops/operation.h",
        "graph/deferred_gradient.h",
        "ops/fused_activation.h",
        "ops/fused_node.h",
        "ops/lookups.h",
        "optim/gradient_norm.h",
        "optim/optimizer_access.h",
        "graph/roots.h",
        "graph/saved_value.h",
        "optim/shared_memory.h",
        "graph/variable_access.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//autograd/engine",
        "//core",
        "//core/kernels:parallel",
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

# The fused operations and Adam, at the sizes of a real model.
tandem_benchmark(
    name = "layers_benchmark",
    srcs = ["benchmark/layers_benchmark.cc"],
    test_filter = "norm|swiglu",
    deps = [
        ":autograd",
        "//allocator",
        "//examples/fused_op",
    ],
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
        "graph/deferred_gradient_test.cc",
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

# The layers, fused operations and AdamW, on several threads.
tandem_test(
    name = "nn_test",
    srcs = ["nn/layers_test.cc"],
    data = ["testing/from_pytorch.safetensors"],
    env = {"OMP_NUM_THREADS": "3"},
    deps = [
        ":autograd",
        ":testing",
        "//allocator",
        "//core:safetensors",
        "//examples/fused_op",
        "@com_google_googletest//:gtest_main",
    ],
)
