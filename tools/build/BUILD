load(":defs.bzl", "COPTS", "TEST_COPTS", "tandem_library")
load(":precompiled_header.bzl", "precompiled_header")

# Default options for the sanitizers, which silence the false reports that an uninstrumented Abseil
# causes. The sanitizer configurations in .bazelrc link it into every program.
tandem_library(
    name = "sanitizer_options",
    srcs = ["sanitizer_options.cc"],
    visibility = ["//visibility:public"],
    alwayslink = True,
)

# Which sanitizer the build uses, if any. The configurations in .bazelrc set it.
config_setting(
    name = "asan",
    define_values = {"tandem_sanitizer": "address"},
    visibility = ["//:internal"],
)

config_setting(
    name = "tsan",
    define_values = {"tandem_sanitizer": "thread"},
    visibility = ["//:internal"],
)

config_setting(
    name = "precompiled_headers",
    define_values = {"tandem_precompiled_headers": "1"},
    visibility = ["//:internal"],
)

config_setting(
    name = "precompiled_headers_with_clang",
    define_values = {"tandem_precompiled_headers": "1"},
    flag_values = {"@bazel_tools//tools/cpp:compiler": "clang"},
    visibility = ["//:internal"],
)

# The headers that most sources include and that take longest to parse.
_COMMON_INCLUDES = [
    "absl/container/flat_hash_map.h",
    "absl/container/inlined_vector.h",
    "absl/flags/flag.h",
    "absl/functional/any_invocable.h",
    "absl/functional/function_ref.h",
    "absl/status/statusor.h",
    "absl/strings/str_format.h",
    "absl/time/clock.h",
    "absl/types/span.h",
    "algorithm",
    "condition_variable",
    "deque",
    "filesystem",
    "fstream",
    "functional",
    "iostream",
    "map",
    "random",
    "set",
    "thread",
]

_COMMON_DEPS = [
    "@com_google_absl//absl/container:flat_hash_map",
    "@com_google_absl//absl/container:inlined_vector",
    "@com_google_absl//absl/flags:flag",
    "@com_google_absl//absl/functional:any_invocable",
    "@com_google_absl//absl/functional:function_ref",
    "@com_google_absl//absl/status:statusor",
    "@com_google_absl//absl/strings:str_format",
    "@com_google_absl//absl/time",
    "@com_google_absl//absl/types:span",
]

precompiled_header(
    name = "library_headers",
    copts = COPTS,
    includes = _COMMON_INCLUDES,
    visibility = ["//:internal"],
    deps = _COMMON_DEPS,
)

precompiled_header(
    name = "test_headers",
    testonly = True,
    copts = TEST_COPTS,
    includes = _COMMON_INCLUDES + ["gmock/gmock.h"],
    visibility = ["//:internal"],
    deps = _COMMON_DEPS + ["@tandem_googletest//:gtest"],
)
