load("//tools/build:defs.bzl", "tandem_binary")

# tools/compare compiles the other sources here itself, against the peers that it installs.
tandem_binary(
    name = "create_group",
    srcs = ["create_group.cc"],
    deps = [
        "//c10d",
        "//core",
        "//core:program",
    ],
)

tandem_binary(
    name = "core_to_core",
    srcs = ["core_to_core.cc"],
    linkopts = ["-pthread"],
    deps = ["//tools/collective_bench:method"],
)

tandem_binary(
    name = "matrix_products",
    srcs = ["matrix_products.cc"],
    linkopts = ["-pthread"],
    deps = [
        "//allocator",
        "@onednn",
    ],
)

tandem_binary(
    name = "loopback",
    srcs = ["loopback.cc"],
    linkopts = ["-pthread"],
)
