load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

# Runs backward passes over a graph of nodes. It knows nothing of tensors, so any array type can use it.
tandem_library(
    name = "engine",
    srcs = [
        "graph/graphviz.cc",
        "graph/node.cc",
        "graph/plan.cc",
        "pass/caller_queue.cc",
        "pass/pass_lifetime.cc",
        "pass/pass_tasks.cc",
    ],
    hdrs = [
        "engine.h",
        "node.h",
    ],
    implementation_deps = [
        "//core:core_private",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/strings:str_format",
    ],
    private_hdrs = [
        "pass/caller_queue.h",
        "pass/local_pass.h",
        "graph/plan.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//core",
        "@com_google_absl//absl/container:inlined_vector",
        "@com_google_absl//absl/functional:any_invocable",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

# Drives the engine with plain doubles as gradients.
tandem_test(
    name = "engine_test",
    srcs = ["pass/engine_test.cc"],
    deps = [
        ":engine",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)
