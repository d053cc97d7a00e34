load("//tools/build:defs.bzl", "tandem_test", "tandem_test_library")

# The conformance suite for devices and their allocators. A test that links it supplies the device.
tandem_test_library(
    name = "conformance",
    srcs = [
        "conformance/allocator.cc",
        "conformance/autograd.cc",
        "conformance/model.cc",
        "conformance/sharing.cc",
        "conformance/streams.cc",
        "conformance/suite.cc",
    ],
    hdrs = ["conformance/suite.h"],
    deps = [
        "//allocator",
        "//autograd:testing",
        "//core",
        "//core:dlpack",
        "//core/kernels",
        "//core/os",
        "//tests/harness:command",
    ],
)

tandem_test(
    name = "host_streams_test",
    srcs = ["host_streams/host_streams_test.cc"],
    deps = [":conformance"],
)

# Direct calls to the CUDA driver, for tests that play the part of a user's own CUDA code.
tandem_test_library(
    name = "cuda_driver_calls",
    hdrs = ["cuda/driver_calls.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//core/cuda",
        "//core/cuda:internals",
    ],
)

tandem_test_library(
    name = "cuda_cases",
    srcs = [
        "cuda/cuda_graph_test.cc",
        "cuda/cuda_test.cc",
        "cuda/cuda_test.h",
        "cuda/driver_cost_test.cc",
        "cuda/pluggable_allocator_test.cc",
        "cuda/poller_test.cc",
        "cuda/queued_work_test.cc",
    ],
    visibility = ["//tests/gpu:__pkg__"],
    deps = [
        ":conformance",
        ":cuda_driver_calls",
        "//autograd/engine",
        "//core/cuda",
        "//core/cuda:internals",
        "//core/kernels",
        "//integrations/pytorch:block_table",
        "//tests/capi:c_handles",
    ],
)

# The suite on the CUDA double, with the default number of hardware queues and with one.
# //tests/gpu:bundle runs the same cases on a real GPU.
[tandem_test(
    name = name,
    data = [
        "//tests/cuda_double:libcuda.so.1",
        "@cuda//:driver_stub",
    ],
    env = {
        "LD_LIBRARY_PATH": "tests/cuda_double",
        "TANDEM_DRIVER_STUB": "$(rootpath @cuda//:driver_stub)",
    } | env,
    deps = [":cuda_cases"],
) for name, env in [
    ("cuda_test", {}),
    (
        "cuda_one_queue_test",
        {"CUDA_DEVICE_MAX_CONNECTIONS": "1"},
    ),
]]
