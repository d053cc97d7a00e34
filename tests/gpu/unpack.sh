#!/usr/bin/env bash
# Unpacks the GPU bundle at the top of the checkout, in place of any earlier copy. Unlike bazel-bin,
# the folder is no link, so it survives being copied to another machine with the checkout.
set -euo pipefail

checkout=${BUILD_WORKSPACE_DIRECTORY:?use tools/bazel run //tests/gpu:unpack}
rm -rf "$checkout/tandem-gpu"
tar --extract --touch --file=tests/gpu/tandem-gpu.tar.gz --directory="$checkout"
echo "Copy $checkout/tandem-gpu to a machine with a GPU, and start tandem-gpu/run there."
