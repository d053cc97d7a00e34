load("//tools/build:defs.bzl", "tandem_test", "tandem_test_library")

# Tests of process groups whose ranks are real processes, and of the harness that starts them.
tandem_test(
    name = "distributed_test",
    srcs = [
        "groups/backend_test.cc",
        "groups/collectives_test.cc",
        "groups/failure_test.cc",
        "groups/general_form_test.cc",
        "groups/groups_test.cc",
        "groups/harness_test.cc",
        "groups/regroup_test.cc",
        "groups/rendezvous_test.cc",
    ],
    deps = [
        "//allocator",
        "//c10d:launcher_environment_private",
        "//c10d/shm",
        "//tests/harness:command",
        "@nlohmann_json//:json",
    ],
)

# Groups and allocators under `ulimit -v`. Sanitizers map too much for such a limit to mean anything.
tandem_test(
    name = "address_space_test",
    srcs = ["groups/address_space_test.cc"],
    tags = ["unsanitized"],
    deps = [
        ":fork_child",
        "//allocator",
        "//allocator:host_backing",
        "//tests/harness",
    ],
)

# The choice of backend and interface. tests/standalone/run also runs it without Gloo and UCX.
tandem_test(
    name = "optional_backends_test",
    srcs = ["groups/optional_backends_test.cc"],
    tags = ["unsanitized"],
    deps = ["//tests/harness"],
)

# Groups of 64 and 128 processes, which would take too much time and memory under a sanitizer.
tandem_test(
    name = "large_group_test",
    srcs = ["groups/large_group_test.cc"],
    tags = ["unsanitized"],
    deps = [
        "//tests/conformance:reference",
        "//tests/harness",
        "//tests/harness:matchers",
        "//tests/harness:simulated_hosts",
    ],
)

# Tests of how groups begin and end when ranks are lost, and of containers and cloned machines. They
# intercept the socket calls: see groups/creation/system_calls.h.
tandem_test(
    name = "creation_test",
    srcs = glob(["groups/creation/*"]),
    linkopts = [
        "-Wl,--wrap=" + call
        for call in [
            "accept4",
            "bind",
            "connect",
            "listen",
            "recvmsg",
            "send",
            "sendmsg",
        ]
    ],
    linkstatic = True,
    deps = [
        "//allocator",
        "//c10d/rpc",
        "//core/os",
        "//tests/harness",
    ],
)

# Tests of the launcher, which run it as its users do.
tandem_test(
    name = "launcher_test",
    srcs = [
        "programs/launch_hosts_test.cc",
        "programs/launch_output_test.cc",
        "programs/launch_replace_test.cc",
        "programs/launch_test.cc",
    ],
    data = [
        "//tools/launch",
        "//tools/store_server",
    ],
    deps = [
        ":launch_support",
        "//c10d:launch",
        "//c10d:launch_private",
        "//tests/harness:command",
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/strings",
    ],
)

# What the launcher's tests share.
tandem_test_library(
    name = "launch_support",
    hdrs = ["programs/launch_support.h"],
    deps = [
        "//c10d/store",
        "//tests/harness:command",
        "@com_google_absl//absl/time",
    ],
)

# Tests of the other tools and the examples, which run them as their users do.
tandem_test(
    name = "programs_test",
    srcs = [
        "programs/tools_test.cc",
        "programs/train_test.cc",
    ],
    data = [
        "//examples/own_arrays",
        "//examples/parameter_server",
        "//examples/pipeline",
        "//examples/resilient_train",
        "//examples/train",
        "//tools/collective_bench",
        "//tools/launch",
        "//tools/rpc_bench",
        "//tools/store_server",
    ],
    deps = [
        "//c10d:launch",
        "//c10d:launcher_environment_private",
        "//tests/harness:command",
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/strings",
        "@nlohmann_json//:json",
    ],
)

# Runs a function in a child made by fork.
tandem_test_library(
    name = "fork_child",
    hdrs = ["fork/child.h"],
    deps = ["//tests/harness"],
)

# Tests of what a child made by fork inherits. The sanitizers' own locks and thread lists do not
# survive a fork in a program with threads.
tandem_test(
    name = "fork_test",
    srcs = [
        "fork/local_test.cc",
        "fork/ranks_test.cc",
    ],
    # So that the parent has kernel threads when it forks.
    env = {"OMP_NUM_THREADS": "2"},
    tags = ["unsanitized"],
    deps = [
        ":fork_child",
        "//allocator",
        "//autograd",
        "//autograd/distributed",
        "//c10d/rpc",
        "//c10d/store",
        "//tests/harness",
    ],
)

# Tests under ulimits and in fake containers. Sanitizers need resources of their own, and replace
# pthread_create as this test does.
tandem_test(
    name = "limits_test",
    srcs = [
        "limits/cgroup_test.cc",
        "limits/container_test.cc",
        "limits/exhaustion_test.cc",
        "limits/fake_system.h",
    ],
    data = ["//examples/train"],
    linkopts = ["-ldl"],
    tags = ["unsanitized"],
    deps = [
        "//allocator",
        "//autograd",
        "//autograd/ddp",
        "//autograd/engine",
        "//c10d/rpc",
        "//core/os",
        "//tests/harness:command",
        "@com_google_absl//absl/strings",
    ],
)
