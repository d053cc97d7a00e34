"""A test that a public library depends on no more than it may, and that its headers stand alone."""

load("@rules_cc//cc:defs.bzl", "CcInfo")

_ReachedInfo = provider("What a library depends on.", fields = {"places": "Packages and @repositories."})

_WATCHED = {"cuda": "@cuda", "dlpack": "@dlpack", "gloo": "@gloo", "highway": "@hwy", "json": "@json", "onednn": "@onednn", "ucx": "@ucx"}
_UNWATCHED = ["abseil", "absl", "asio"]

def _places_of(label):
    """Returns the entries of targets.bzl that a dependency on `label` needs: none, or one."""
    repository = label.repo_name
    if not repository:
        # Only this repository's own builds depend on the precompiled headers.
        return [] if label.package == "tools/build" else [label.package]
    if [name for name in _UNWATCHED if name in repository]:
        return []
    return [place for name, place in _WATCHED.items() if name in repository] or ["@" + repository]

def _reached_impl(target, ctx):
    deps = getattr(ctx.rule.attr, "deps", []) + getattr(ctx.rule.attr, "implementation_deps", [])
    inner = [] if target.label.repo_name else [dep[_ReachedInfo].places for dep in deps]
    return [_ReachedInfo(places = depset(_places_of(target.label), transitive = inner))]

_reached = aspect(implementation = _reached_impl, attr_aspects = ["deps", "implementation_deps"])

# Compiles a header alone, with only the include paths that its users get. It fails if the header
# includes one of the third-party libraries that must stay out of the public API.
_CHECK_HEADER = """
included=$1 && shift
g++ -std=c++20 -xc++ -fsyntax-only -Wall -Wextra -Werror -MD -MF "$included" "$@" || exit
! grep -E '/include/(asio|gloo/|hwy/|nlohmann/|oneapi/|cuda|nccl|ucp/)' "$included"
"""

def _check_header(ctx, header, context):
    included = ctx.actions.declare_file("{}.headers/{}.d".format(ctx.label.name, header.basename))
    flags = ctx.actions.args().add(included).add(header)
    flags.add_all(context.includes, format_each = "-I%s")
    flags.add_all(context.quote_includes, before_each = "-iquote")
    flags.add_all(context.system_includes, before_each = "-isystem")
    ctx.actions.run_shell(
        command = _CHECK_HEADER,
        arguments = [flags],
        inputs = context.headers,
        outputs = [included],
        mnemonic = "CheckHeader",
        progress_message = "Compiling %s alone" % header.short_path,
        use_default_shell_env = True,
    )
    return included

def _standalone_test_impl(ctx):
    library = ctx.attr.library
    context = library[CcInfo].compilation_context

    # A header named *-inl.h is for Highway kernels, and so includes Highway.
    checks = [
        _check_header(ctx, header, context)
        for header in context.direct_public_headers
        if header.is_source and not header.basename.endswith("-inl.h")
    ]
    strays = [place for place in library[_ReachedInfo].places.to_list() if place not in ctx.attr.may_reach]
    script = ctx.actions.declare_file(ctx.label.name + ".sh")
    body = "echo '{} depends on {}'; exit 1".format(library.label, ", ".join(strays)) if strays else ""
    ctx.actions.write(script, "#!/bin/sh\n" + body + "\n", is_executable = True)
    return [DefaultInfo(executable = script, runfiles = ctx.runfiles(checks))]

standalone_test = rule(
    implementation = _standalone_test_impl,
    test = True,
    attrs = {
        "library": attr.label(mandatory = True, aspects = [_reached], providers = [CcInfo]),
        "may_reach": attr.string_list(mandatory = True, doc = "What the library may depend on: see targets.bzl."),
    },
)
