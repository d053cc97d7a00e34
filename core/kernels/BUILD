load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

# Instruction sets older than AVX2 take the portable code, which halves the time to compile.
HIGHWAY_TARGETS = ["-DHWY_DISABLED_TARGETS='(HWY_SSSE3|HWY_SSE4)'"]

# Matches builds with Clang, which lacks two of the GCC options below.
config_setting(
    name = "clang",
    flag_values = {"@bazel_tools//tools/cpp:compiler": "clang"},
)

# The options with which the compiler vectorises plain loops.
VECTORISE = [
    "-ftree-vectorize",
    "-fno-math-errno",
    "-fno-trapping-math",
    # Fused multiply-adds would make results depend on the instruction set.
    "-ffp-contract=off",
] + select({
    ":clang": [],
    "//conditions:default": [
        "-fvect-cost-model=dynamic",
        "-funswitch-loops",
    ],
})

# Elementwise arithmetic and reductions, vectorised with Highway for each instruction set.
tandem_library(
    name = "kernels",
    srcs = [
        "combine/combine.cc",
        "cpu/elementwise.cc",
        "cpu/reduce.cc",
    ],
    hdrs = [
        "combine.h",
        "reduce.h",
    ],
    copts = HIGHWAY_TARGETS + VECTORISE,
    friends = ["//autograd:__subpackages__"],
    implementation_deps = [
        ":parallel",
        "//core:core_private",
        "@com_google_highway//:hwy",
    ],
    private_hdrs = [
        "combine/unchecked.h",
        "cpu/elementwise.h",
        "parallel/rows.h",
    ],
    # Highway makes each of these sources include itself, once for each instruction set.
    textual_hdrs = [
        "cpu/elementwise.cc",
        "cpu/reduce.cc",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/types:span",
    ],
)

# The parallel loop that divides a kernel among a rank's cores.
tandem_library(
    name = "parallel",
    srcs = ["parallel/parallel.cc"],
    hdrs = ["parallel.h"],
    implementation_deps = [
        "//core",
        "//core:core_private",
        "//core/os",
        "//core/os:limits",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
    ],
)

# Helpers for writing a kernel with Highway.
tandem_library(
    name = "vectors",
    hdrs = ["vectors-inl.h"],
    visibility = ["//visibility:public"],
    deps = [
        "@com_google_highway//:hwy",
        "@com_google_highway//:math",
    ],
)

NN_KERNELS = [
    "nn/activations",
    "nn/dropout",
    "nn/normalization",
    "nn/softmax",
]

# The kernels of autograd's neural-network operations.
tandem_library(
    name = "nn",
    srcs = [kernel + ".cc" for kernel in NN_KERNELS],
    hdrs = [kernel + ".h" for kernel in NN_KERNELS],
    copts = HIGHWAY_TARGETS + VECTORISE,
    implementation_deps = [
        ":vectors",
        "@com_google_highway//:hwy",
    ],
    textual_hdrs = [kernel + ".cc" for kernel in NN_KERNELS],
    visibility = ["//autograd:__subpackages__"],
)

# Reductions that the network backends compute in stages.
tandem_library(
    name = "partial_reduction",
    srcs = ["cpu/partial_reduction.cc"],
    hdrs = ["cpu/partial_reduction.h"],
    copts = VECTORISE,
    implementation_deps = [":kernels"],
    visibility = ["//c10d:__subpackages__"],
    deps = [
        "//core",
        "@com_google_absl//absl/types:span",
    ],
)

# Tests Combine and the parallel loop, and runs the CPU kernels on every instruction set that this machine has.
tandem_test(
    name = "kernels_test",
    srcs = [
        "combine/combine_test.cc",
        "cpu/average_test.cc",
        "kernels_test.cc",
        "nn/nn_test.cc",
        "parallel/parallel_test.cc",
    ],
    env = {"OMP_NUM_THREADS": "3"},
    deps = [
        ":kernels",
        ":kernels_private",
        ":nn",
        ":parallel",
        "//core",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
        "@com_google_highway//:hwy",
    ],
)
