load("//third_party:if_installed.bzl", "if_installed")
load("//tools/build:defs.bzl", "tandem_library")

# The backend over UCX. It needs only UCX's headers to build, and loads the library on first use.
tandem_library(
    name = "ucx",
    srcs = ["ucx.cc"],
    hdrs = ["ucx.h"],
    implementation_deps = [
        ":transport",
        "//c10d/net:backend",
    ],
    visibility = ["//visibility:public"],
    deps = ["//c10d:backend"],
)

# The target above or, without UCX, the one below. It lets //c10d build either way.
if_installed(
    name = "optional",
    fallback = ":absent",
    library = "@ucx//:headers",
    visibility = ["//c10d:__pkg__"],
    deps = [":ucx"],
)

# The same header, with a factory that says what to install.
tandem_library(
    name = "absent",
    srcs = ["absent.cc"],
    hdrs = ["ucx.h"],
    deps = ["//c10d:backend"],
)

# UCX's tagged messages, as a Transport.
tandem_library(
    name = "transport",
    srcs = [
        "transport/library.cc",
        "transport/ucx_transport.cc",
        "transport/worker.cc",
    ],
    hdrs = [
        "transport/library.h",
        "transport/ucx_transport.h",
        "transport/worker.h",
    ],
    linkopts = ["-ldl"],
    visibility = ["//tests/net:__pkg__"],
    deps = [
        "//c10d:backend",
        "//c10d/net:failure_detector",
        "//c10d/net:transport",
        "//core",
        "//core/os:back_off",
        "//core/os:network",
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@ucx//:headers",
    ],
)
