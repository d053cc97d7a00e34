load("//tools/build:defs.bzl", "tandem_binary", "tandem_library")

tandem_library(
    name = "allocator_benchmark_main",
    testonly = True,
    srcs = ["allocator_benchmark.cc"],
    deps = [
        "//allocator",
        "//core/cuda",
        "@com_github_google_benchmark//:benchmark",
        "@cuda//:headers",
    ],
)

tandem_binary(
    name = "allocator_benchmark",
    testonly = True,
    deps = [
        ":allocator_benchmark_main",
        "@cuda//:runtime",
    ],
)

tandem_binary(
    name = "allocator_benchmark_on_double",
    testonly = True,
    deps = [
        ":allocator_benchmark_main",
        "//tests/cuda_double:runtime",
    ],
)

tandem_binary(
    name = "cuda_test",
    testonly = True,
    deps = ["//tests/devices:cuda_cases"],
)

tandem_binary(
    name = "c10d_test",
    testonly = True,
    deps = ["//tests/conformance:gpu_cases"],
)

_PROGRAMS = [
    ":c10d_test",
    "//tools/collective_bench:nccl_bench",
    ":allocator_benchmark",
    ":cuda_test",
]

# The GPU tests and benchmarks, for a machine with no Bazel: unpack it and call tandem-gpu/run.
genrule(
    name = "bundle",
    testonly = True,
    srcs = _PROGRAMS + [
        "pack",
        "run",
    ],
    outs = ["tandem-gpu.tar.gz"],
    cmd = "$(location pack) $@ $(location run) " + " ".join([
        "$(location {})".format(program)
        for program in _PROGRAMS
    ]),
)

# Unpacks the bundle as the folder tandem-gpu at the top of the checkout, which git ignores.
# buildifier: disable=native-sh-binary
sh_binary(
    name = "unpack",
    testonly = True,
    srcs = ["unpack.sh"],
    data = [":bundle"],
)

# buildifier: disable=native-sh-test
sh_test(
    name = "bundle_test",
    size = "small",
    timeout = "moderate",
    srcs = ["bundle_test.sh"],
    data = [
        "fake_program",
        "unpack.sh",
        ":allocator_benchmark_on_double",
        ":bundle",
        "//tests/cuda_double:libcuda.so.1",
        "//tests/nccl_double:libnccl.so.2",
    ],
    tags = [
        "block-network",
        "unsanitized",
    ],
)
