load("//tools/build:defs.bzl", "tandem_library", "tandem_test", "tandem_test_library")

package(default_visibility = ["//tests:__subpackages__"])

# The conformance suite: what every backend must do. A test that links it supplies the list of
# backends, as conformance.h describes.
tandem_test_library(
    name = "conformance",
    srcs = [
        "cases/averages.cc",
        "cases/behaviour.cc",
        "cases/failures.cc",
        "cases/results.cc",
        "cases/transfers.cc",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":reference",
        ":suite",
        "@com_google_absl//absl/base:config",
    ],
)

# The suite's data-parallel cases. They are separate so that a backend's author need not build autograd.
tandem_test_library(
    name = "data_parallel",
    srcs = [
        "cases/data_parallel.cc",
        "cases/data_parallel_lists.cc",
        "cases/data_parallel_memory.cc",
    ],
    deps = [
        ":suite",
        "//autograd:testing",
        "//autograd/ddp",
        "//core/kernels",
    ],
)

# The fixture and the helpers that the cases share.
tandem_test_library(
    name = "suite",
    srcs = ["suite.cc"],
    hdrs = [
        "conformance.h",
        "suite.h",
    ],
    deps = [
        "//allocator",
        "//c10d:process_group",
        "//core",
        "//tests/harness",
    ],
)

# A serial implementation of every collective, against which results are checked.
tandem_library(
    name = "reference",
    testonly = True,
    srcs = ["reference.cc"],
    hdrs = ["reference.h"],
    # It is not under test, and with sanitizers it would take a third of the suite's time.
    copts = [
        "-O2",
        "-fno-sanitize=all",
    ],
    visibility = ["//:internal"],
    deps = [
        "//c10d:process_group",
        "//core",
    ],
)

tandem_test_library(
    name = "host_backends",
    srcs = ["backends/host_backends.cc"],
    deps = [
        ":suite",
        "//c10d",
        "//tests/harness:simulated_hosts",
    ],
)

# The suite on the backends that need no GPU.
#
# An ordinary build runs every pair of a backend and a device. The sanitizers share the pairs, here
# and in gpu_test, so that each case runs on each pair under at least one. //tests/net:net_test runs
# every transport under both.
tandem_test(
    name = "host_test",
    timeout = "long",
    args = select({
        "//tools/build:asan": ["--gtest_filter=-*/ShmOnHostStreams:*/Tcp:*/Gloo"],
        "//tools/build:tsan": ["--gtest_filter=-*/Shm:*/TcpOnHostStreams:*/Ucx"],
        "//conditions:default": [],
    }),
    # In one piece, it and gpu_test would run on alone for minutes after all other tests.
    shard_count = 4,
    deps = [
        ":conformance",
        ":data_parallel",
        ":host_backends",
    ],
)

tandem_test_library(
    name = "gpu_backends",
    srcs = ["backends/gpu_backends.cc"],
    hdrs = ["backends/gpu_backends.h"],
    deps = [
        ":suite",
        "//c10d",
        "//c10d/nccl",
        "//core/cuda",
    ],
)

tandem_test_library(
    name = "gpu_cases",
    srcs = [
        "cases/gpu.cc",
        "cases/gpu_deadlocks.cc",
        "cases/gpu_graphs.cc",
        "cases/gpu_large_groups.cc",
    ],
    deps = [
        ":conformance",
        ":data_parallel",
        ":gpu_backends",
        "//tests/devices:cuda_driver_calls",
    ],
)

# The suite with tensors on a GPU, using the CUDA and NCCL doubles. //tests/gpu:bundle runs the same
# cases on a real GPU.
tandem_test(
    name = "gpu_test",
    timeout = "long",
    args = select({
        "//tools/build:asan": ["--gtest_filter=-*/ShmOnGpu"],
        "//tools/build:tsan": ["--gtest_filter=-*/GlooOnGpu"],
        "//conditions:default": [],
    }),
    data = [
        "//tests/cuda_double:libcuda.so.1",
        "//tests/nccl_double:libnccl.so.2",
    ],
    env = {"LD_LIBRARY_PATH": "tests/cuda_double:tests/nccl_double"},
    shard_count = 4,
    deps = [":gpu_cases"],
)

# The same with one hardware queue, in which a stream that waits holds up all others.
tandem_test(
    name = "gpu_one_queue_test",
    timeout = "long",
    data = [
        "//tests/cuda_double:libcuda.so.1",
        "//tests/nccl_double:libnccl.so.2",
    ],
    env = {
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "LD_LIBRARY_PATH": "tests/cuda_double:tests/nccl_double",
    },
    # The sanitizers see the same code in gpu_test.
    tags = ["unsanitized"],
    deps = [":gpu_cases"],
)
