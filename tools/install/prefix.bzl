"""Gathers what the C++ API needs outside Bazel: its headers, one archive, and each part's linker flags."""

load("@rules_cc//cc:defs.bzl", "CcInfo")
load("@rules_cc//cc:find_cc_toolchain.bzl", "find_cc_toolchain", "use_cc_toolchain")

# Copies each header to include/, and joins the archives. `ar q` keeps members of the same name.
_GATHER = """
set -e
out=$1 ar=$2 && shift 2
mkdir -p "$out/lib"
for file; do
  case $file in
    *.o) "$ar" qcD "$out/lib/libtandem_cxx.a" "$file" ;;
    *) install -D -m 644 "$file" "$out/include/${file#*/_virtual_includes/*/}" ;;
  esac
done
"$ar" sD "$out/lib/libtandem_cxx.a"
"""

def _linker_inputs(target):
    return target[CcInfo].linking_context.linker_inputs.to_list()

def _link_flags(target):
    """Returns the flags that link the system's libraries under `target`, each once."""
    return {flag: None for each in _linker_inputs(target) for flag in each.user_link_flags}.keys()

def _cxx_prefix_impl(ctx):
    targets = ctx.attr.parts.keys()
    headers = depset(transitive = [target[CcInfo].compilation_context.headers for target in targets])
    files = depset(
        [header for header in headers.to_list() if "/_virtual_includes/" in header.path] + [
            object_file
            for target in targets
            for each in _linker_inputs(target)
            for library in each.libraries
            for object_file in library.pic_objects or library.objects
        ],
    )
    toolchain = find_cc_toolchain(ctx)
    folder = ctx.actions.declare_directory(ctx.label.name)
    ctx.actions.run_shell(
        command = _GATHER,
        arguments = [ctx.actions.args().add(folder.path).add(toolchain.ar_executable).add_all(files)],
        inputs = depset(transitive = [files, headers, toolchain.all_files]),
        outputs = [folder],
        mnemonic = "GatherCxxApi",
        use_default_shell_env = True,
    )
    flags = ctx.actions.declare_file("TandemLinkFlags.cmake")
    ctx.actions.write(flags, "".join([
        'set(_tandem_{}_flags "{}")\n'.format(name, ";".join(_link_flags(target)))
        for target, name in ctx.attr.parts.items()
    ]))
    return [DefaultInfo(files = depset([folder, flags]), runfiles = ctx.runfiles([folder, flags]))]

cxx_prefix = rule(
    implementation = _cxx_prefix_impl,
    doc = "Makes a folder with include/ and lib/libtandem_cxx.a, and the file TandemLinkFlags.cmake.",
    attrs = {
        "parts": attr.label_keyed_string_dict(
            mandatory = True,
            providers = [CcInfo],
            doc = "From each library to the name of its CMake target.",
        ),
    },
    toolchains = use_cc_toolchain(),
)
