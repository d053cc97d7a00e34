# The programs behind tools/compare; compare.py describes the folders. Bazel builds only those in
# probes/. tools/compare compiles libtorch/ and mpi/ itself, against the peers that it installs.

load("//tools/build:defs.bzl", "tandem_binary")

# One rank that creates groups on request, so that their creation can be timed.
tandem_binary(
    name = "create_group",
    srcs = ["probes/create_group.cc"],
    deps = [
        "//c10d",
        "//core",
        "//core:program",
    ],
)

# One rank that reports its load while its group has nothing to do.
tandem_binary(
    name = "idle_group",
    srcs = ["probes/idle_group.cc"],
    deps = [
        "//c10d",
        "//core",
        "//core:program",
        "@com_google_absl//absl/flags:flag",
        "@com_google_absl//absl/strings:str_format",
        "@com_google_absl//absl/time",
    ],
)

# One rank that reports how many sockets it holds.
tandem_binary(
    name = "count_sockets",
    srcs = ["probes/count_sockets.cc"],
    deps = [
        "//c10d",
        "//core",
        "//core:program",
        "@com_google_absl//absl/strings:str_format",
    ],
)

# The time that two cores need to exchange data: the limit for a collective in shared memory.
tandem_binary(
    name = "core_to_core",
    srcs = ["probes/core_to_core.cc"],
    linkopts = ["-pthread"],
    deps = ["//tools/collective_bench:method"],
)

# The time of the matrix products of //examples/train alone: the limit for a training epoch.
tandem_binary(
    name = "matrix_products",
    srcs = ["probes/matrix_products.cc"],
    linkopts = ["-pthread"],
    deps = [
        "//allocator",
        "@onednn",
    ],
)

# The time to exchange data over loopback TCP: the limit for the store and the network backends.
tandem_binary(
    name = "loopback",
    srcs = ["probes/loopback.cc"],
    linkopts = ["-pthread"],
)
