"""The macros that declare Tandem's libraries, programs and tests, each with the right flags."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load(":benchmark_test.bzl", "benchmark_test")
load(":precompiled_header.bzl", "precompiled")
load(":unified_source.bzl", "unify")

COPTS = ["-std=c++20"]

# Tests are not optimised, since optimising their bodies takes far longer than running them.
TEST_COPTS = COPTS + ["-O0", "-U_FORTIFY_SOURCE"]

_LIBRARY_HEADERS = precompiled("library_headers")
_TEST_HEADERS = precompiled("test_headers")
_NO_HEADERS = struct(copts = [], deps = [])

def _library(name, copts, headers, srcs = [], deps = [], implementation_deps = [], private_hdrs = [], friends = None, **kwargs):
    """Implements tandem_library, with the given `copts` and precompiled `headers`."""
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
        copts = copts + headers.copts,
        implementation_deps = implementation_deps + sources + headers.deps,
        include_prefix = prefix,
        linkstatic = True,
        deps = deps,
        **kwargs
    )

def tandem_library(name, copts = [], **kwargs):
    """A cc_library whose headers are included as "tandem/<package>/<file>".

    Its sources are compiled as one unit: see unified_source.bzl. A source that is also in
    `textual_hdrs` includes itself, as Highway kernels do, and is compiled alone.

    Args:
      name: the target's name.
      copts: further compiler flags. They may not suit the precompiled header, so a library that
        has any is compiled without it.
      **kwargs: the arguments of cc_library, and two more. `private_hdrs` are headers that the
        library's users cannot include, just as they cannot include those of `implementation_deps`.
        A target of this package, or of one in the visibility list `friends`, gets both kinds by
        also depending on NAME_private.
    """
    _library(name, COPTS + copts, _NO_HEADERS if copts else _LIBRARY_HEADERS, **kwargs)

def tandem_binary(name, deps = [], **kwargs):
    """A cc_binary with the repository's compiler flags."""
    cc_binary(
        name = name,
        copts = COPTS + _LIBRARY_HEADERS.copts,
        deps = deps + _LIBRARY_HEADERS.deps,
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
    """A libFuzzer program from NAME.cc. Only --config=fuzz links it; other builds compile it."""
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
    """A shared library that a test loads in place of the real library called `name`."""
    srcs, sources = unify(name, srcs)
    cc_binary(
        name = name,
        testonly = True,
        srcs = srcs,
        # LeakSanitizer crashes on the thread-local blocks that a loaded library gets otherwise.
        copts = COPTS + ["-fPIC", "-ftls-model=initial-exec"],
        linkopts = linkopts + ["-pthread", "-Wl,-soname," + name],
        linkshared = True,
        deps = deps + sources,
        **kwargs
    )

def tandem_test_library(name, **kwargs):
    """A library of test cases or test helpers. Its cases run in every test that depends on it."""
    _library(name, TEST_COPTS, _TEST_HEADERS, testonly = True, alwayslink = True, **kwargs)

def tandem_test(name, srcs = [], deps = [], env = {}, tags = [], timeout = "moderate", **kwargs):
    """A hermetic cc_test, which sees no network but its own loopback interface."""
    srcs, sources = unify(name, srcs)
    cc_test(
        name = name,
        srcs = srcs,
        deps = deps + sources + _TEST_HEADERS.deps,
        copts = TEST_COPTS + _TEST_HEADERS.copts,
        # Several tests run at once, so kernels take one thread unless a test asks for more.
        env = {"OMP_NUM_THREADS": "1"} | env,
        size = "small",
        tags = tags + ["block-network"],
        timeout = timeout,
        **kwargs
    )
