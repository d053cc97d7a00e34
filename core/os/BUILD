load("//tools/build:defs.bzl", "tandem_library")

# Thin wrappers of what Linux provides: descriptors, memory mappings, sockets and processes.
tandem_library(
    name = "os",
    srcs = [
        "fd.cc",
        "memory.cc",
        "process.cc",
        "socket.cc",
    ],
    hdrs = [
        "busy_poller.h",
        "fd.h",
        "memory.h",
        "process.h",
        "socket.h",
        "unique_id.h",
    ],
    implementation_deps = [":host"],
    visibility = ["//:internal"],
    deps = [
        ":limits",
        "//core",
        "//core:core_private",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings:str_format",
        "@com_google_absl//absl/time",
        "@com_google_absl//absl/types:span",
    ],
)

# Finds a host that has vanished, from the silence of a TCP connection to it.
tandem_library(
    name = "keepalive",
    srcs = ["keepalive.cc"],
    hdrs = ["keepalive.h"],
    implementation_deps = [
        "//core",
        "@com_google_absl//absl/strings",
    ],
    visibility = ["//:internal"],
    deps = [
        ":os",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/time",
    ],
)

# What the process's limits and its container allow it. //core itself depends on this target.
tandem_library(
    name = "limits",
    srcs = [
        "cgroup.cc",
        "limits.cc",
    ],
    hdrs = [
        "cgroup.h",
        "limits.h",
    ],
    implementation_deps = [
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/strings:str_format",
    ],
    visibility = ["//:internal"],
    deps = ["@com_google_absl//absl/status"],
)

# Reads a host name or address as a person typed it.
tandem_library(
    name = "host",
    srcs = ["host.cc"],
    hdrs = ["host.h"],
    implementation_deps = [
        "//core",
        "@com_google_absl//absl/strings",
    ],
    visibility = ["//:internal"],
    deps = ["@com_google_absl//absl/status:statusor"],
)

# TCP listeners, and the choice of a local address to listen on.
tandem_library(
    name = "network",
    srcs = ["network.cc"],
    hdrs = ["network.h"],
    visibility = ["//:internal"],
    deps = [
        ":os",
        "//core",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
    ],
)

# Reads at an offset, and writes that survive a crash.
tandem_library(
    name = "files",
    srcs = ["files.cc"],
    hdrs = ["files.h"],
    implementation_deps = [
        ":os",
        "//core",
    ],
    visibility = ["//:internal"],
    deps = [
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
    ],
)

# The pauses between attempts at something that may soon succeed.
tandem_library(
    name = "back_off",
    hdrs = ["back_off.h"],
    visibility = ["//:internal"],
    deps = [
        "//core",
        "@com_google_absl//absl/time",
    ],
)
