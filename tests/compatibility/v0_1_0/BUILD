# What a user of release 0.1.0 may have written: code, BUILD files, command lines and stored files.
# It must keep working in every later release.
#
# This package is frozen. If a change breaks it, fix the change: keep the old name as an alias, the
# old header as a forwarding one, or the old flag beside the new. What a later release adds goes
# into a package for that release, beside this one. Depend only on public libraries here.

load("@tandem//tests/harness:defs.bzl", "tandem_distributed_test")
load("//tools/build:defs.bzl", "tandem_test", "tandem_test_library")
load(":headers.bzl", "header_checks")

# Other tests run the same code under the sanitizers.
TAGS = ["unsanitized"]

header_checks(name = "headers")

# Uses every public declaration that needs no GPU toolkit, and checks the results.
tandem_test_library(
    name = "cases",
    srcs = [
        "allocator_test.cc",
        "autograd_test.cc",
        "backend_test.cc",
        "core_test.cc",
        "data_parallel_test.cc",
        "engine_test.cc",
        "harness_test.cc",
        "helpers.h",
        "process_group_test.cc",
        "rpc_test.cc",
        "store_test.cc",
    ],
    deps = [
        "@tandem//allocator",
        "@tandem//autograd",
        "@tandem//autograd:variable",
        "@tandem//autograd/ddp",
        "@tandem//autograd/ddp:reducer",
        "@tandem//autograd/distributed",
        "@tandem//autograd/engine",
        "@tandem//c10d",
        "@tandem//c10d:backend",
        "@tandem//c10d:launch",
        "@tandem//c10d:process_group",
        "@tandem//c10d/gloo",
        "@tandem//c10d/hybrid",
        "@tandem//c10d/rpc",
        "@tandem//c10d/shm",
        "@tandem//c10d/store",
        "@tandem//core",
        "@tandem//core:dlpack",
        "@tandem//core:program",
        "@tandem//core/kernels",
        "@tandem//tests/harness",
        "@tandem//tests/harness:distributed",
        "@tandem//tests/harness:matchers",
    ],
)

# Runs those cases, through the public macro with every argument that it had.
tandem_distributed_test(
    name = "library_test",
    size = "small",
    timeout = "moderate",
    backends = [
        "gloo",
        "hybrid",
        "shm",
    ],
    data = [
        "testdata/snapshot.pickle",
        "testdata/trace.csv",
    ],
    env = {"OMP_NUM_THREADS": "1"},
    tags = TAGS,
    world_size = [
        1,
        2,
    ],
    deps = [
        ":cases",
        "@tandem//tools/build:sanitizer_options",
    ],
)

# The macro with a single size and its default backend.
tandem_distributed_test(
    name = "single_size_test",
    size = "small",
    timeout = "moderate",
    args = ["--gtest_filter=*DistributedTest.*"],
    env = {"OMP_NUM_THREADS": "1"},
    tags = TAGS,
    world_size = 3,
    deps = [":cases"],
)

# Bazel skips it without the CUDA toolkit or NCCL's header.
tandem_test(
    name = "cuda_nccl_test",
    srcs = ["cuda_nccl_test.cc"],
    env = {"CUDA_VISIBLE_DEVICES": "-1"},
    tags = TAGS,
    deps = [
        "@com_google_googletest//:gtest_main",
        "@tandem//c10d:process_group",
        "@tandem//c10d/nccl",
        "@tandem//c10d/store",
        "@tandem//core/cuda",
    ],
)

# No test links it, since that would run the whole conformance suite again.
tandem_test_library(
    name = "conformance_backend",
    srcs = ["conformance_backend.cc"],
    deps = ["@tandem//tests/conformance"],
)

# The programs that had public visibility.
filegroup(
    name = "public_programs",
    srcs = [
        "@tandem//examples/hello",
        "@tandem//examples/train",
        "@tandem//tools/launch",
        "@tandem//tools/replay",
        "@tandem//tools/store_server",
    ],
)

# The programs' flags, reports and environment variables.
# buildifier: disable=native-sh-test
sh_test(
    name = "command_line_test",
    size = "small",
    timeout = "moderate",
    srcs = ["command_line_test.py"],
    data = [
        "testdata/trace.csv",
        ":public_programs",
        "@tandem//examples/own_arrays",
        "@tandem//examples/parameter_server",
        "@tandem//examples/pipeline",
        "@tandem//examples/resilient_train",
        "@tandem//tools/collective_bench",
        "@tandem//tools/rpc_bench",
    ],
    tags = TAGS + ["block-network"],
)

# The scripts' options and variables. It reads them from the source tree, so it runs outside the
# sandbox and its result is never cached.
# buildifier: disable=native-sh-test
sh_test(
    name = "scripts_test",
    size = "small",
    srcs = ["scripts_test.py"],
    tags = TAGS + [
        "external",
        "local",
    ],
)
