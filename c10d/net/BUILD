load("//tools/build:defs.bzl", "tandem_library")

package(default_visibility = ["//:internal"])

# Opens authenticated connections between ranks, on first use.
tandem_library(
    name = "connection",
    srcs = [
        "connection/address.cc",
        "connection/connector.cc",
        "connection/event_loop.cc",
        "connection/handshake.cc",
    ],
    hdrs = [
        "connection/address.h",
        "connection/connector.h",
        "connection/event_loop.h",
        "connection/handshake.h",
        "connection/send_backlog.h",
    ],
    deps = [
        "//c10d:backend",
        "//core",
        "//core/os",
        "//core/os:back_off",
        "//core/os:keepalive",
        "//core/os:network",
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/container:flat_hash_set",
        "@com_google_absl//absl/functional:any_invocable",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/types:span",
    ],
)

# Learns of the peers' deaths, closes and failures, and floods the news.
tandem_library(
    name = "failure_detector",
    srcs = [
        "failure/failure_detector.cc",
        "failure/failure_protocol.cc",
    ],
    hdrs = [
        "failure/failure_detector.h",
        "failure/failure_protocol.h",
    ],
    deps = [
        ":connection",
        "//c10d:backend",
        "//c10d/algorithms:topology",
        "//core",
        "//core/os",
        "//core/os:keepalive",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/container:flat_hash_set",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

# A ring buffer in shared memory, for a stream of bytes between processes of one host.
tandem_library(
    name = "byte_ring",
    srcs = ["transport/byte_ring.cc"],
    hdrs = ["transport/byte_ring.h"],
    deps = [
        "//core",
        "//core/os",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

# The Transport interface, and its implementation over byte streams such as TCP's.
tandem_library(
    name = "transport",
    srcs = [
        "transport/framed_stream.cc",
        "transport/stream_transport.cc",
        "transport/tcp_stream.cc",
    ],
    hdrs = [
        "transport/byte_stream.h",
        "transport/framed_stream.h",
        "transport/stream_transport.h",
        "transport/transport.h",
    ],
    deps = [
        ":connection",
        ":failure_detector",
        "//c10d:backend",
        "//core",
        "//core/os",
        "//core/os:back_off",
        "//core/os:network",
        "@com_google_absl//absl/container:node_hash_map",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

# The backend that runs the algorithms, and sends and receives, on any Transport.
tandem_library(
    name = "backend",
    srcs = [
        "backend/executor.cc",
        "backend/network_backend.cc",
    ],
    hdrs = [
        "backend/executor.h",
        "backend/network_backend.h",
        "backend/transport_links.h",
    ],
    deps = [
        ":connection",
        ":failure_detector",
        ":transport",
        "//c10d:backend",
        "//c10d:message_matcher",
        "//c10d/algorithms",
        "//c10d/algorithms:topology",
        "//core",
        "//core/kernels:partial_reduction",
        "//core/os",
        "//core/os:limits",
        "@com_google_absl//absl/container:node_hash_map",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
    ],
)
