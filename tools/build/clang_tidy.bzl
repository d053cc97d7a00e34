"""An aspect that runs clang-tidy once on each C++ source, as a cacheable action."""

load("@rules_cc//cc:defs.bzl", "CcInfo", "cc_common")

def _flags(context, ctx):
    flags = ctx.actions.args()
    flags.add_all(["-xc++", "-std=c++20", "-Wall", "-Wextra", "-Wthread-safety"])
    flags.add_all(["-Wno-missing-field-initializers", "-Wno-sign-compare"])

    # Use the system's headers, and not those that this clang-tidy was built with.
    flags.add_all(["--sysroot=/", "--gcc-toolchain=/usr"])

    # Keep the static analyzer shallow: following every call would triple the time.
    flags.add_all(["-Xclang", "-analyzer-config", "-Xclang", "mode=shallow,max-nodes=20000"])
    flags.add_all(context.defines, format_each = "-D%s")
    flags.add_all(context.includes, format_each = "-I%s")
    flags.add_all(context.quote_includes, before_each = "-iquote")
    flags.add_all(context.system_includes, before_each = "-isystem")
    return flags

def _clang_tidy_impl(target, ctx):
    if CcInfo not in target:
        return []
    context = cc_common.merge_compilation_contexts(compilation_contexts = [
        each[CcInfo].compilation_context
        for each in [target] + getattr(ctx.rule.attr, "implementation_deps", [])
    ])
    stamps = []
    for source in getattr(ctx.rule.files, "srcs", []):
        if source.extension != "cc":
            continue
        stamp = ctx.actions.declare_file("{}.tidy/{}".format(ctx.label.name, source.basename))
        options = ctx.actions.args()
        options.add_all([stamp, ctx.var.get("clang_tidy", "clang-tidy"), source, "--quiet"])
        options.add(ctx.file._config, format = "--config-file=%s")
        if ctx.rule.attr.testonly:
            # The analyzer takes a minute on each file that uses GoogleMock.
            options.add("--checks=-clang-analyzer-*")
        options.add("--")
        ctx.actions.run_shell(
            command = 'stamp=$1; shift; "$@" "--target=$(g++ -dumpmachine)" >"$stamp" 2>&1 || { cat "$stamp"; exit 1; }',
            arguments = [options, _flags(context, ctx)],
            inputs = depset(
                ctx.rule.files.srcs + [ctx.file._config],
                transitive = [context.headers],
            ),
            outputs = [stamp],
            mnemonic = "ClangTidy",
            progress_message = "Linting %s" % source.short_path,
            use_default_shell_env = True,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attrs = {"_config": attr.label(default = "//:.clang-tidy", allow_single_file = True)},
)
