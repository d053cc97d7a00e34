"""The C++ rules as this repository uses them."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load(":benchmark_test.bzl", "benchmark_test")
load(":unified_source.bzl", "unify")

_COPTS = ["-std=c++20"]

# Optimising test bodies takes far longer than running them.
_TEST_COPTS = ["-O0", "-U_FORTIFY_SOURCE"]

def tandem_library(name, srcs = [], copts = [], deps = [], implementation_deps = [], private_hdrs = [], friends = None, **kwargs):
    """A library whose headers are included as "tandem/<package>/<file>".

    Its users cannot include `private_hdrs`, or the headers of `implementation_deps`. This package,
    and those in `friends`, get them by also depending on NAME_private.
    """
    prefix = "tandem/" + native.package_name()
    if private_hdrs:
        cc_library(
            name = name + "_private",
            testonly = kwargs.get("testonly"),
            hdrs = private_hdrs,
            include_prefix = prefix,
            visibility = friends,
            deps = deps + implementation_deps,
        )
        implementation_deps = [name + "_private"]
    srcs, sources = unify(name, srcs, apart = kwargs.get("textual_hdrs", []))
    cc_library(
        name = name,
        srcs = srcs,
        copts = _COPTS + copts,
        implementation_deps = implementation_deps + sources,
        include_prefix = prefix,
        linkstatic = True,
        deps = deps,
        **kwargs
    )

def tandem_binary(name, **kwargs):
    """A program."""
    cc_binary(
        name = name,
        copts = _COPTS,
        **kwargs
    )

def tandem_benchmark(name, deps = [], test_filter = ".", **kwargs):
    """A Google Benchmark program, and a test that runs the cases in `test_filter` briefly."""
    benchmark_test(
        name = name + "_test",
        size = "small",
        timeout = "moderate",
        filter = test_filter,
        program = name,
        tags = ["block-network", "unsanitized"],
    )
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

def tandem_double(name, srcs, deps, linkopts = [], **kwargs):
    """A shared library that stands in for the one of that name."""
    srcs, sources = unify(name, srcs)
    cc_binary(
        name = name,
        testonly = True,
        srcs = srcs,
        # LeakSanitizer crashes on the thread-local blocks that a loaded library gets otherwise.
        copts = _COPTS + ["-fPIC", "-ftls-model=initial-exec"],
        linkopts = linkopts + ["-pthread", "-Wl,-soname," + name],
        linkshared = True,
        deps = deps + sources,
        **kwargs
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

def tandem_test(name, srcs = [], deps = [], env = {}, tags = [], timeout = "moderate", **kwargs):
    """A hermetic test: it sees no network but its own loopback interface."""
    srcs, sources = unify(name, srcs)
    cc_test(
        name = name,
        srcs = srcs,
        deps = deps + sources,
        copts = _COPTS + _TEST_COPTS,
        # The system's OpenMP runtime is not instrumented for TSan.
        env = {"OMP_NUM_THREADS": "1"} | env,
        size = "small",
        tags = tags + ["block-network"],
        timeout = timeout,
        **kwargs
    )
