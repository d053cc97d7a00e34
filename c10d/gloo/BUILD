load("//third_party:if_installed.bzl", "if_installed")
load("//tools/build:defs.bzl", "tandem_library")

# The backend over Gloo's TCP transport.
tandem_library(
    name = "gloo",
    srcs = ["gloo.cc"],
    hdrs = ["gloo.h"],
    implementation_deps = [
        ":transport",
        "//c10d/net:backend",
    ],
    visibility = ["//visibility:public"],
    deps = ["//c10d:backend"],
)

# The target above or, without Gloo, the one below. It lets //c10d build either way.
if_installed(
    name = "optional",
    fallback = ":absent",
    library = "@gloo",
    visibility = ["//c10d:__pkg__"],
    deps = [":gloo"],
)

# The same header, with a factory that says what to install.
tandem_library(
    name = "absent",
    srcs = ["absent.cc"],
    hdrs = ["gloo.h"],
    visibility = ["//c10d:__pkg__"],
    deps = ["//c10d:backend"],
)

# Gloo's sends and receives, as a Transport.
tandem_library(
    name = "transport",
    srcs = [
        "transport/gloo_transport.cc",
        "transport/mesh.cc",
    ],
    hdrs = [
        "transport/gloo_transport.h",
        "transport/mesh.h",
    ],
    visibility = ["//tests/net:__pkg__"],
    deps = [
        "//c10d:backend",
        "//c10d/algorithms",
        "//c10d/net:failure_detector",
        "//c10d/net:transport",
        "//core",
        "//core/os",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@gloo",
    ],
)
