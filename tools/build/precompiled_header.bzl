"""Precompiled headers, which save about a third of the time that this repository takes to compile.

Nearly every source includes the same headers of the standard library and Abseil, and g++ takes one
to two seconds to parse them. They are parsed once for each build configuration instead.

Only builds with --define=tandem_precompiled_headers=1 use them. Tandem's own .bazelrc sets that,
so a workspace that depends on Tandem does not. A source must still include all that it uses:
clang-tidy and the downstream tests compile it without the precompiled header.
"""

load("@rules_cc//cc:action_names.bzl", "CPP_COMPILE_ACTION_NAME")
load("@rules_cc//cc:defs.bzl", "CcInfo", "cc_common")
load("@rules_cc//cc:find_cc_toolchain.bzl", "find_cc_toolchain", "use_cc_toolchain")

# With these, Clang also saves the templates that the headers use, and no time stamps.
_FOR_CLANG = ["-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"]

def _precompiled_header_impl(ctx):
    header = ctx.actions.declare_file(ctx.label.name + ".h")
    ctx.actions.write(header, "".join(["#include <{}>\n".format(each) for each in ctx.attr.includes]))

    # g++ uses NAME.gch in place of NAME if both were compiled with compatible flags, so the
    # command line is the toolchain's own for a C++ source.
    precompiled = ctx.actions.declare_file(header.basename + ".gch")
    toolchain = find_cc_toolchain(ctx)

    # Clang gets the header as its standard input, or it would save a path in this action's sandbox.
    is_clang = toolchain.compiler == "clang"
    action = {
        "action_name": CPP_COMPILE_ACTION_NAME,
        "feature_configuration": cc_common.configure_features(
            ctx = ctx,
            cc_toolchain = toolchain,
            requested_features = ctx.features,
            unsupported_features = ctx.disabled_features,
        ),
    }
    libraries = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    variables = cc_common.create_compile_variables(
        cc_toolchain = toolchain,
        feature_configuration = action["feature_configuration"],
        output_file = precompiled.path,
        preprocessor_defines = libraries.defines,
        source_file = "-" if is_clang else header.path,
        system_include_directories = depset(
            transitive = [libraries.includes, libraries.quote_includes, libraries.system_includes],
        ),
        user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts + ctx.attr.copts,
    )
    compiler = [cc_common.get_tool_for_action(**action), "-xc++-header"] + (_FOR_CLANG if is_clang else [])
    ctx.actions.run_shell(
        command = '"$@" <' + header.path,
        arguments = compiler + cc_common.get_memory_inefficient_command_line(variables = variables, **action),
        inputs = depset([header], transitive = [libraries.headers, toolchain.all_files]),
        outputs = [precompiled],
        mnemonic = "PrecompileHeader",
        progress_message = "Precompiling " + header.short_path,
        use_default_shell_env = True,
    )
    own = cc_common.create_compilation_context(headers = depset([header, precompiled]))
    return [
        DefaultInfo(files = depset([header])),
        CcInfo(compilation_context = cc_common.merge_compilation_contexts(compilation_contexts = [own, libraries])),
    ]

precompiled_header = rule(
    implementation = _precompiled_header_impl,
    doc = "Generates NAME.h and precompiles it. A target uses it through `precompiled`, below.",
    attrs = {
        "copts": attr.string_list(doc = "The `copts` of the targets that use it."),
        "deps": attr.label_list(providers = [CcInfo], doc = "The libraries that `includes` are from."),
        "includes": attr.string_list(mandatory = True, doc = "The headers that NAME.h includes."),
    },
    fragments = ["cpp"],
    toolchains = use_cc_toolchain(),
)

def precompiled(name):
    """Returns the `copts` and `deps` with which a target uses //tools/build:NAME."""
    header = "tools/build/{}.h".format(name)
    enabled = Label("//tools/build:precompiled_headers")
    return struct(
        copts = select({
            # g++ parses the plain header if the precompiled one does not suit it, as when the cache
            # holds one from before a compiler upgrade. That is only slower, so it gets a warning.
            enabled: ["-include", header, "-Winvalid-pch", "-Wno-error=invalid-pch"],
            Label("//tools/build:precompiled_headers_with_clang"): ["-include-pch", "$(BINDIR)/" + header + ".gch"],
            "//conditions:default": [],
        }),
        deps = select({enabled: [Label("//tools/build:" + name)], "//conditions:default": []}),
    )
