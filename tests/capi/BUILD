load("//tools/build:defs.bzl", "tandem_test", "tandem_test_library")

tandem_test_library(
    name = "c_handles",
    hdrs = ["c_handles.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//c10d:backend",
        "//capi",
        "//integrations/pytorch:owned",
    ],
)

tandem_test_library(
    name = "forwarding_store",
    hdrs = ["forwarding_store.h"],
    deps = [
        ":c_handles",
        "//tests/harness:matchers",
    ],
)

tandem_test(
    name = "capi_test",
    srcs = [
        "groups_test.cc",
        "healing_test.cc",
        "memory_test.cc",
        "stores_test.cc",
    ],
    deps = [
        ":c_handles",
        ":forwarding_store",
        "//tests/harness",
        "//tests/harness:matchers",
    ],
)

tandem_test(
    name = "nccl_test",
    srcs = ["nccl_test.cc"],
    data = [
        "//tests/cuda_double:libcuda.so.1",
        "//tests/nccl_double:libnccl.so.2",
    ],
    env = {"LD_LIBRARY_PATH": "tests/cuda_double:tests/nccl_double"},
    tags = ["unsanitized"],
    deps = [
        ":c_handles",
        "//core/cuda",
        "//tests/harness",
        "//tests/harness:matchers",
    ],
)

# buildifier: disable=native-sh-test
sh_test(
    name = "abi_test",
    size = "small",
    srcs = ["abi_test.sh"],
    data = [
        "describe_abi.c",
        "//capi:abi/abi.txt",
        "//capi:libtandem.so.1",
        "//capi:tandem.h",
    ],
    tags = [
        "block-network",
        "unsanitized",
    ],
)
