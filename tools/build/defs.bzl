"""The C++ rules as this repository uses them."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

_COPTS = ["-std=c++20"]

# Optimising test bodies takes far longer than running them.
_TEST_COPTS = ["-O0", "-U_FORTIFY_SOURCE"]

def tandem_library(name, copts = [], **kwargs):
    """A library whose headers are included as "tandem/<package>/<file>"."""
    cc_library(
        name = name,
        copts = _COPTS + copts,
        include_prefix = "tandem/" + native.package_name(),
        linkstatic = True,
        **kwargs
    )

def tandem_binary(name, **kwargs):
    """A program."""
    cc_binary(
        name = name,
        copts = _COPTS,
        **kwargs
    )

def tandem_benchmark(name, deps = [], **kwargs):
    """A Google Benchmark program."""
    tandem_binary(
        name = name,
        testonly = True,
        deps = deps + [Label("@com_github_google_benchmark//:benchmark_main")],
        **kwargs
    )

def tandem_fuzzer(name, deps):
    """A libFuzzer program from NAME.cc. Only --config=fuzz can link it; the rest compile it."""
    tandem_library(
        name = name + "_body",
        testonly = True,
        srcs = [name + ".cc", "input.h"],
        alwayslink = True,
        deps = deps,
    )
    tandem_binary(
        name = name,
        testonly = True,
        linkopts = ["-fsanitize=fuzzer"],
        tags = ["manual"],
        deps = [name + "_body"],
    )

def tandem_test_library(name, **kwargs):
    """Test cases that run in every test which depends on them."""
    tandem_library(
        name = name,
        testonly = True,
        alwayslink = True,
        copts = _TEST_COPTS,
        **kwargs
    )

def tandem_test(name, env = {}, tags = [], timeout = "moderate", **kwargs):
    """A hermetic test: it sees no network but its own loopback interface."""
    cc_test(
        name = name,
        copts = _COPTS + _TEST_COPTS,
        # The system's OpenMP runtime is not instrumented for TSan.
        env = {"OMP_NUM_THREADS": "1"} | env,
        size = "small",
        tags = tags + ["block-network"],
        timeout = timeout,
        **kwargs
    )
