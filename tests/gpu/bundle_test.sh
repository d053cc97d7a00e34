#!/usr/bin/env bash
# Tests the GPU bundle (//tests/gpu:bundle) without a GPU. It unpacks the archive and runs it as a
# user would, with the test doubles in place of the CUDA driver and NCCL.
set -euo pipefail

fail() {
  echo "$*" >&2
  exit 1
}

archive=$PWD/tests/gpu/tandem-gpu.tar.gz
double=$PWD/tests/cuda_double:$PWD/tests/nccl_double
benchmark=$PWD/tests/gpu/allocator_benchmark_on_double
(($(stat --dereference --format=%s "$archive") < 50 << 20)) || fail "it is over 50 MiB"
cd "$TEST_TMPDIR"
tar -xf "$archive"

# The bundle must hold every library that its programs link, apart from glibc's.
outside=$(LD_LIBRARY_PATH=tandem-gpu/lib ldd tandem-gpu/bin/* |
  awk '$2 == "=>" && $3 !~ /^tandem-gpu/ && $1 !~ /^lib[cm]\.so/')
[[ -z $outside ]] || fail "it needs libraries that it does not hold: $outside"

# A few cases of each test program pass, in an otherwise empty environment.
output=$(env -i PATH="$PATH" LD_LIBRARY_PATH="$double" GTEST_FILTER='SharingTest.*:NcclTest.Takes*' tandem-gpu/run tests) ||
  fail "$output"
[[ $output == *"OK ] NcclTest"*"OK ] SharingTest"*"is the CUDA double"*"passed: c10d_test cuda_test" ]] || fail "$output"

# With no GPU, the script fails with a single line.
! output=$(CUDA_VISIBLE_DEVICES='' tandem-gpu/run 2>&1) || fail "it passed with no GPU"
[[ $output == "CUDA cannot be used: "* && $output != *$'\n'* ]] || fail "$output"

# Both benchmarks run. The allocator's is a build that links the double of the CUDA runtime.
output=$(LD_LIBRARY_PATH=$double "$benchmark" --benchmark_min_time=0.001 2>&1) || fail "$output"
for contestant in Tandem CudaMalloc CudaMallocAsync; do
  [[ $output == *"Churn<$contestant>"* ]] || fail "$output"
done

output=$(LD_LIBRARY_PATH=$double:tandem-gpu/lib tandem-gpu/bin/nccl_bench --collective=alltoall --sizes=4194304 2>&1) ||
  fail "$output"
[[ $output == "AllToAll on 2 ranks over nccl"*4194304* ]] || fail "$output"
