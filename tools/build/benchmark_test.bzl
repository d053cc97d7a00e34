"""A test that a Google Benchmark program runs without an error. It does not check the times."""

_SCRIPT = """#!/usr/bin/env bash
set -o pipefail
{program} --benchmark_min_time=0 '--benchmark_filter={filter}' | tee "$TEST_TMPDIR/output" || exit
grep -q Iterations "$TEST_TMPDIR/output" && ! grep -q 'ERROR OCCURRED' "$TEST_TMPDIR/output"
"""

def _benchmark_test_impl(ctx):
    script = ctx.actions.declare_file(ctx.label.name + ".sh")
    content = _SCRIPT.format(program = ctx.executable.program.short_path, filter = ctx.attr.filter)
    ctx.actions.write(script, content, is_executable = True)
    return [DefaultInfo(executable = script, runfiles = ctx.attr.program[DefaultInfo].default_runfiles)]

benchmark_test = rule(
    implementation = _benchmark_test_impl,
    test = True,
    attrs = {
        "filter": attr.string(mandatory = True),
        "program": attr.label(mandatory = True, executable = True, cfg = "target"),
    },
)
