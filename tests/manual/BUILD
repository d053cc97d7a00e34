load("//tools/build:defs.bzl", "tandem_binary", "tandem_test", "tandem_test_library")

# Tests that need a peer product, privileges or much memory. `//...` builds the programs and runs
# none of the tests: name one to run it.

exports_files(
    ["hosts/two_hosts.sh"],
    visibility = ["//tests/chaos:__pkg__"],
)

_OUTSIDE_THE_SANDBOX = [
    "external",
    "local",
    "manual",
]

# Runs Tandem with PyTorch's TCPStore, torchrun, Open MPI and MPICH, which it installs.
# buildifier: disable=native-sh-test
sh_test(
    name = "real_clients_test",
    size = "large",
    srcs = ["pytorch/real_clients_test.sh"],
    data = [
        "pytorch/pytorch_store.py",
        ":store_client",
        "//examples/train",
        "//tools:setup.sh",
        "//tools/store_server",
    ],
    env_inherit = [
        "HOME",
        "PATH",
        "TANDEM_CACHE",
    ],
    tags = _OUTSIDE_THE_SANDBOX,
)

# Compares a small transformer's losses and gradients with those of PyTorch, which it installs.
# buildifier: disable=native-sh-test
sh_test(
    name = "language_model_test",
    size = "large",
    srcs = ["pytorch/language_model_test.sh"],
    data = [
        "pytorch/language_model.py",
        ":language_model",
        "//tools:setup.sh",
    ],
    env_inherit = [
        "HOME",
        "PATH",
        "TANDEM_CACHE",
    ],
    tags = _OUTSIDE_THE_SANDBOX,
)

tandem_test_library(
    name = "language_model_main",
    srcs = ["pytorch/language_model.cc"],
    deps = [
        "//allocator",
        "//autograd",
        "//autograd:testing",
        "@nlohmann_json//:json",
    ],
)

tandem_binary(
    name = "language_model",
    testonly = True,
    deps = [":language_model_main"],
)

# Runs a job on two network namespaces that stand for two hosts. It needs root, or user namespaces.
# buildifier: disable=native-sh-test
sh_test(
    name = "two_hosts_test",
    size = "large",
    srcs = ["hosts/two_hosts_test.sh"],
    data = [
        "hosts/two_hosts.sh",
        "//examples/train",
        "//tools:setup.sh",
        "//tools/collective_bench",
    ],
    env_inherit = [
        "HOME",
        "PATH",
        "TANDEM_CACHE",
    ],
    tags = _OUTSIDE_THE_SANDBOX,
)

tandem_binary(
    name = "store_client",
    srcs = ["pytorch/store_client.cc"],
    deps = [
        "//c10d/store",
        "//core",
        "//core:program",
        "@com_google_absl//absl/flags:flag",
    ],
)

tandem_test_library(
    name = "huge_cases",
    srcs = ["huge/huge_test.cc"],
    deps = ["//tests/harness:command"],
)

# Collectives on more than 2^31 elements. It needs 9 GiB of memory.
tandem_test(
    name = "huge_test",
    tags = ["manual"],
    deps = [":huge_cases"],
)
