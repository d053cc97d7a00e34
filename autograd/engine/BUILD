load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

tandem_library(
    name = "engine",
    srcs = [
        "caller.cc",
        "graphviz.cc",
        "node.cc",
        "pass_lifetime.cc",
        "pass_tasks.cc",
        "plan.cc",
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
        "caller.h",
        "local_pass.h",
        "plan.h",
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

tandem_test(
    name = "engine_test",
    srcs = ["engine_test.cc"],
    deps = [
        ":engine",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)
