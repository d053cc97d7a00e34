load("//tools/build:defs.bzl", "tandem_library", "tandem_test", "tandem_test_library")

# What every backend must do. The test that links it names the backends: see conformance.h.
tandem_test_library(
    name = "conformance",
    srcs = [
        "behaviour_conformance.cc",
        "result_conformance.cc",
        "suite.cc",
        "suite.h",
        "transfer_conformance.cc",
    ],
    hdrs = ["conformance.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":reference",
        "//allocator",
        "//c10d:process_group",
        "//core",
        "//tests/harness",
    ],
)

tandem_library(
    name = "reference",
    testonly = True,
    srcs = ["reference.cc"],
    hdrs = ["reference.h"],
    deps = [
        "//c10d:process_group",
        "//core",
    ],
)

tandem_test(
    name = "host_test",
    srcs = ["host_test.cc"],
    deps = [
        ":conformance",
        "//c10d",
    ],
)

tandem_test_library(
    name = "gpu_cases",
    srcs = ["gpu_test.cc"],
    visibility = ["//tests/gpu:__pkg__"],
    deps = [
        ":conformance",
        "//c10d",
        "//c10d/nccl",
        "//core/cuda",
    ],
)

# On the doubles. //tests/gpu:bundle takes the same cases to a GPU.
tandem_test(
    name = "gpu_test",
    data = [
        "//tests/cuda_double:libcuda.so.1",
        "//tests/nccl_double:libnccl.so.2",
    ],
    env = {"LD_LIBRARY_PATH": "tests/cuda_double:tests/nccl_double"},
    deps = [":gpu_cases"],
)
