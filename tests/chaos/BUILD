load("//tools/build:defs.bzl", "tandem_test", "tandem_test_library")

# Seeded runs of random operations, with a fault at a random moment. To make many runs:
#   tools/bazel run //tests/chaos -- --seeds=300
tandem_test(
    name = "chaos",
    deps = [
        ":runs",
        "//tests/conformance:host_backends",
    ],
)

# The same runs on NCCL, with the doubles in place of a GPU.
tandem_test(
    name = "nccl_chaos",
    data = [
        "//tests/cuda_double:libcuda.so.1",
        "//tests/nccl_double:libnccl.so.2",
    ],
    env = {"LD_LIBRARY_PATH": "tests/cuda_double:tests/nccl_double"},
    deps = [
        ":runs",
        "//tests/conformance:gpu_backends",
    ],
)

# The test cases that the two targets above share.
tandem_test_library(
    name = "runs",
    srcs = ["chaos_test.cc"],
    deps = [
        "//tests/conformance:reference",
        "//tests/conformance:suite",
        "@com_google_absl//absl/flags:flag",
    ],
)

# Cuts the link between two network namespaces. It needs root, or user namespaces.
# buildifier: disable=native-sh-test
sh_test(
    name = "cut_link_test",
    size = "large",
    srcs = ["cut_link_test.sh"],
    data = [
        "//tests/manual:hosts/two_hosts.sh",
        "//tools:setup.sh",
        "//tools/collective_bench",
    ],
    env_inherit = [
        "HOME",
        "PATH",
        "TANDEM_CACHE",
    ],
    tags = [
        "external",
        "local",
        "manual",
    ],
)
