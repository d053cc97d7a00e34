load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tools/build:defs.bzl", "tandem_benchmark", "tandem_library", "tandem_test")

_UMBRELLA_DEPS = [
    ":launch",
    ":process_group",
    "//c10d/hybrid",
    "//c10d/shm",
    "//c10d/store",
    "//c10d/tcp",
    "//c10d/ucx:optional",
    "@com_google_absl//absl/status:statusor",
]

# The umbrella target: the store, the front end, the launcher and every backend
# that needs no GPU. It builds whether or not Gloo and UCX are installed.
tandem_library(
    name = "c10d",
    srcs = ["group/default_backend.cc"],
    hdrs = ["c10d.h"],
    implementation_deps = [
        ":launcher_environment_private",
        "//core",
    ],
    visibility = ["//visibility:public"],
    deps = _UMBRELLA_DEPS + ["//c10d/gloo:optional"],
)

# The same, but never with Gloo. It is for libtandem.so, which must load beside libtorch's own Gloo.
tandem_library(
    name = "without_gloo",
    srcs = ["group/default_backend.cc"],
    hdrs = ["c10d.h"],
    implementation_deps = [
        ":launcher_environment_private",
        "//core",
    ],
    visibility = ["//capi:__pkg__"],
    deps = _UMBRELLA_DEPS + ["//c10d/gloo:absent"],
)

# The front end: ProcessGroup, with no backend.
tandem_library(
    name = "process_group",
    srcs = [
        "group/group_state.cc",
        "group/process_group.cc",
        "group/regroup.cc",
        "group/subgroup.cc",
    ],
    hdrs = [
        "collective.h",
        "peer_op.h",
        "process_group.h",
    ],
    implementation_deps = [
        ":rendezvous",
        ":scheduler",
        "//c10d/job",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/strings",
    ],
    private_hdrs = ["group/group_state.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":backend",
        "//allocator",
        "//c10d/store",
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
        "@com_google_absl//absl/types:span",
    ],
)

# The interface that a backend implements, and the types that it works with.
tandem_library(
    name = "backend",
    srcs = [
        "backend/fault.cc",
        "backend/member.cc",
        "backend/operation.cc",
        "backend/signature.cc",
        "flight_record/flight_record.cc",
    ],
    hdrs = [
        "backend.h",
        "doorbell.h",
        "event_count.h",
        "fault.h",
        "flight_record.h",
        "member.h",
        "network_options.h",
        "operation.h",
        "signature.h",
    ],
    implementation_deps = [
        "//core/os",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/strings:cord",
        "@com_google_absl//absl/strings:str_format",
        "@com_google_absl//absl/time",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//c10d/store",
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

# Tagged sends and receives, for a backend that has a byte stream to each peer.
tandem_library(
    name = "message_matcher",
    srcs = [
        "matching/match_queues.cc",
        "matching/message_matcher.cc",
    ],
    hdrs = [
        "matching/match_queues.h",
        "matching/message_matcher.h",
    ],
    visibility = [
        "//c10d:__subpackages__",
        "//tests/fuzz:__pkg__",
    ],
    deps = [
        ":backend",
        "//core",
        "//core/os:limits",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
    ],
)

# Compares the matcher with a naive model, and checks its errors and limits.
tandem_test(
    name = "message_matcher_test",
    srcs = ["matching/message_matcher_test.cc"],
    deps = [
        ":message_matcher",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)

# Starts one host's ranks of a job, and replaces those that fail.
tandem_library(
    name = "launch",
    srcs = [
        "launch/console.cc",
        "launch/coordinator.cc",
        "launch/inherited_state.cc",
        "launch/job_store.cc",
        "launch/launch.cc",
        "launch/launch_record.cc",
        "launch/local_job.cc",
        "launch/meeting.cc",
        "launch/output_channel.cc",
        "launch/rank_environment.cc",
        "launch/rank_process.cc",
        "launch/summary.cc",
        "launch/unix_group.cc",
    ],
    hdrs = ["launch.h"],
    friends = ["//tests:__pkg__"],
    implementation_deps = [
        ":launcher_environment_private",
        ":line_relay",
        "//c10d/store",
        "//core",
        "//core/os",
        "//core/os:host",
        "//core/os:keepalive",
        "@com_google_absl//absl/memory",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
    ],
    private_hdrs = [
        "launch/console.h",
        "launch/coordinator.h",
        "launch/inherited_state.h",
        "launch/launch_record.h",
        "launch/job_store.h",
        "launch/local_job.h",
        "launch/meeting.h",
        "launch/output_channel.h",
        "launch/rank_environment.h",
        "launch/rank_process.h",
        "launch/summary.h",
        "launch/unix_group.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":launcher_environment",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/time",
    ],
)

# Reads and builds the environment variables that give a process its rank and
# the store's address.
tandem_library(
    name = "launcher_environment",
    srcs = ["launch/placement.cc"],
    hdrs = ["launcher_environment.h"],
    friends = ["//:internal"],
    implementation_deps = [
        "//core",
        "//core/os:host",
        "@com_google_absl//absl/strings",
    ],
    private_hdrs = ["launch/placement.h"],
    deps = ["@com_google_absl//absl/status:statusor"],
)

# Merges the ranks' output for the launcher, a whole line at a time.
tandem_library(
    name = "line_relay",
    srcs = ["launch/line_relay.cc"],
    hdrs = ["launch/line_relay.h"],
    deps = [
        "//core",
        "//core/os",
    ],
)

# How ranks find each other through the store, for process groups and for RPC.
tandem_library(
    name = "rendezvous",
    srcs = [
        "rendezvous/arrival.cc",
        "rendezvous/attempt.cc",
        "rendezvous/diagnosis.cc",
        "rendezvous/failure_vote.cc",
        "rendezvous/hosted_store.cc",
        "rendezvous/liveness_sockets.cc",
        "rendezvous/rendezvous.cc",
    ],
    hdrs = [
        "rendezvous/attempt.h",
        "rendezvous/claim.h",
        "rendezvous/failure_vote.h",
        "rendezvous/hosted_store.h",
        "rendezvous/liveness_sockets.h",
        "rendezvous/rendezvous.h",
    ],
    implementation_deps = [
        "//c10d/store:name_lookup",
        "//core/os:back_off",
        "//core/os:network",
        "@com_google_absl//absl/cleanup",
    ],
    visibility = [
        "//c10d/rpc:__pkg__",
        "//tests/fuzz:__pkg__",
    ],
    deps = [
        ":backend",
        ":launcher_environment",
        ":launcher_environment_private",
        "//c10d/store",
        "//core",
        "//core/os",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/time",
    ],
)

# Validates and stages a group's operations, and runs them on its backend.
tandem_library(
    name = "scheduler",
    srcs = [
        "flight_record/tick_clock.cc",
        "schedule/plain_request.cc",
        "schedule/request.cc",
        "schedule/scheduler.cc",
        "schedule/staging.cc",
        "schedule/work.cc",
    ],
    hdrs = [
        "flight_record/flight_recorder.h",
        "flight_record/tick_clock.h",
        "schedule/plain_request.h",
        "schedule/request.h",
        "schedule/scheduler.h",
        "schedule/spinner.h",
        "schedule/stage_list.h",
        "schedule/staging.h",
        "schedule/work.h",
    ],
    deps = [
        ":backend",
        "//allocator",
        "//core",
        "//core:core_private",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/container:inlined_vector",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
        "@com_google_absl//absl/types:span",
        "@com_google_highway//:hwy",
    ],
)

# Tests rendezvous with launchers' variables, late names, NAT and older store servers.
tandem_test(
    name = "rendezvous_test",
    srcs = [
        "rendezvous/environment_test.cc",
    ],
    deps = [
        ":launcher_environment",
        ":launcher_environment_private",
        ":rendezvous",
        "//c10d/net:connection",
        "//c10d/store",
        "//c10d/store:testing",
        "//core/os",
        "//tests/harness:matchers",
        "//tests/harness:reserved_port",
        "@com_google_googletest//:gtest_main",
    ],
)

# Creates a group on a backend that has no run-time type information. UBSan needs that information.
cc_test(
    name = "no_rtti_test",
    size = "small",
    srcs = ["backend/no_rtti_test.cc"],
    copts = ["-fno-rtti"],
    tags = [
        "block-network",
        "unsanitized",
    ],
    deps = [
        ":backend",
        ":process_group",
        "//c10d/store",
        "@com_google_googletest//:gtest_main",
    ],
)

# Runs the scheduler on a fake backend, and counts the calls that it makes.
tandem_test(
    name = "scheduler_test",
    srcs = ["schedule/scheduler_test.cc"],
    deps = [
        ":scheduler",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)

# Measures a barrier's latency, and the CPU load of an idle or waiting group.
tandem_benchmark(
    name = "group_benchmark",
    srcs = [
        "benchmark/group_benchmark.cc",
        "benchmark/pair.h",
    ],
    deps = [":c10d"],
)

# Measures how the time of sends and receives grows with the number that are pending.
tandem_benchmark(
    name = "transfer_benchmark",
    srcs = [
        "benchmark/pair.h",
        "benchmark/transfer_benchmark.cc",
    ],
    test_filter = "OneMessage|messages:1000/",
    deps = [
        ":c10d",
        "//core",
    ],
)
