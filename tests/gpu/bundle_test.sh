#!/usr/bin/env bash
# Tests the GPU bundle (//tests/gpu:bundle) without a GPU. It unpacks the archive and runs it as a
# user would: first with the test doubles in place of the CUDA driver and NCCL, and then with fake
# programs that fail, crash and hang.
set -euo pipefail

fail() {
  echo "line ${BASH_LINENO[-2]}: $*" >&2
  exit 1
}

# Runs "${@:2}", which may start with variables, in an otherwise empty environment. Expects the exit
# status $1, and sets `output`.
expect_status() {
  local status=0
  output=$(env -i PATH="$PATH" "${@:2}" 2>&1) || status=$?
  ((status == $1)) || fail "the status is $status: $output"
}

# Expects `output` to hold each argument, in that order.
expect_output() {
  local rest=$output text
  for text in "$@"; do
    [[ $rest == *"$text"* ]] || fail "\"$text\" is missing from: $output"
    rest=${rest#*"$text"}
  done
}

cuda=$PWD/tests/cuda_double
nccl=$PWD/tests/nccl_double
benchmark=$PWD/tests/gpu/allocator_benchmark_on_double
fake_program=$PWD/tests/gpu/fake_program
BUILD_WORKSPACE_DIRECTORY=$TEST_TMPDIR tests/gpu/unpack.sh
cd "$TEST_TMPDIR"

# The folder must leave room for the checkout in a copy of 64 MiB, and hold no link.
(($(du --summarize --bytes tandem-gpu | cut -f1) < 40 << 20)) || fail "it is over 40 MiB"
[[ -z $(find tandem-gpu -type l) ]] || fail "it holds a link"

# The bundle must hold every library that its programs link, apart from glibc's.
outside=$(LD_LIBRARY_PATH=tandem-gpu/lib ldd tandem-gpu/bin/* |
  awk '$2 == "=>" && $3 !~ /^tandem-gpu/ && $1 !~ /^lib[cm]\.so/')
[[ -z $outside ]] || fail "it needs libraries that it does not hold: $outside"

# Every case is in exactly one shard, and the quick one comes first.
expect_status 0 tandem-gpu/run --list
[[ $output == "quick "* ]] || fail "$output"
expect_output "quick NcclTest." cuda-1 allocator-1 nccl-1 shm-1 gloo-1 "benchmarks nccl_bench"
cases=$(for program in tandem-gpu/bin/*_test; do
  env -i LD_LIBRARY_PATH=tandem-gpu/lib "$program" --gtest_list_tests
done | grep -c '^  ')
(($(grep -vc ^benchmarks <<<"$output") == cases)) || fail "there are $cases cases: $output"
[[ -z $(cut -d' ' -f2 <<<"$output" | sort | uniq --repeated) ]] || fail "a case is repeated: $output"

# Real cases pass, with NCCL only among Python's packages.
mkdir -p site-packages/nvidia/nccl/lib
cp "$nccl/libnccl.so.2" site-packages/nvidia/nccl/lib
expect_status 0 LD_LIBRARY_PATH="$cuda" PYTHONPATH="$PWD/site-packages" tandem-gpu/run --out=real \
  NcclTest.TakesOnlyItsGpusTensorsInEitherMode SharingTest.EmptyBlockCanBeShared \
  DriverTest.ToolkitsStubIsNamed nccl_bench
expect_output "is the CUDA double" "NCCL is in $PWD/site-packages/nvidia/nccl/lib" "passed NcclTest" \
  "passed SharingTest" "skipped DriverTest.ToolkitsStubIsNamed (needs the toolkit)" "passed nccl_bench"
[[ $(<real/summary.txt) == "$output" ]] || fail "the summary differs: $(<real/summary.txt)"
output=$(<real/log.txt)
expect_output "OK ] NcclTest" "OK ] SharingTest" "AllReduce on 2 ranks over nccl"

# With no GPU, the script fails with a single line.
expect_status 1 LD_LIBRARY_PATH="$cuda" CUDA_VISIBLE_DEVICES= tandem-gpu/run
[[ $output == "CUDA cannot be used: "* && $output != *$'\n'* ]] || fail "$output"

# Both benchmarks run. The allocator's is a build that links the double of the CUDA runtime.
expect_status 0 LD_LIBRARY_PATH="$cuda" "$benchmark" --benchmark_min_time=0.001
expect_output "Churn<Tandem>" "Churn<CudaMalloc>" "Churn<CudaMallocAsync>"

nccl_bench=(LD_LIBRARY_PATH="$cuda:$nccl:tandem-gpu/lib" tandem-gpu/bin/nccl_bench)
expect_status 0 "${nccl_bench[@]}" --collective=alltoall --sizes=4194304
[[ $output == "AllToAll on 2 ranks over nccl"*4194304* ]] || fail "$output"
# Ranks may share a GPU, by choice or because the double has only two.
for flag in --devices=0 --ranks=3; do
  expect_status 0 "${nccl_bench[@]}" "$flag" --sizes=1048576 --samples=1
  expect_output "Ranks share a GPU" "over nccl" 1048576
done

# From here on the programs are fakes.
mkdir -p fake/bin
cp tandem-gpu/run fake
for program in tandem-gpu/bin/*; do cp "$fake_program" "fake/bin/${program##*/}"; done
run=(LD_LIBRARY_PATH="$nccl" RANK_LOCK="$PWD/rank.lock" fake/run)

expect_rank_to_die() {
  flock --wait 30 rank.lock true || fail "a rank outlived its case"
}

# A failure, a crash or a skip hides no later case or shard, and a case leaves no rank behind.
expect_status 1 CASES="A.Crashes A.Skips A.LeavesARank DeviceTest.Fails" "${run[@]}"
expect_output "FAILED DeviceTest.Fails" "quick: 0 passed, 0 skipped, 1 failed: DeviceTest.Fails" \
  "CRASHED A.Crashes (signal 11)" "skipped A.Skips (the reason)" "passed A.LeavesARank" \
  "cuda-1: 2 passed, 1 skipped, 1 failed: A.Crashes" "benchmarks: 2 passed" "failed: quick cuda-1"
expect_rank_to_die

# A case that hangs is killed with its rank.
expect_status 1 CASES=A.LeavesARankAndHangs "${run[@]}" --case-seconds=1 A.LeavesARankAndHangs
expect_output "HUNG A.LeavesARankAndHangs (killed after 1 s)"
expect_rank_to_die

# The shard's limit cuts hangs short, and its later cases still run.
expect_status 1 CASES="DeviceTest.Hangs1 DeviceTest.Hangs2" "${run[@]}" --shard-seconds=1 quick
expect_output "HUNG DeviceTest.Hangs1 (killed after 1 s)" "HUNG DeviceTest.Hangs2 (killed after 1 s)"

# A run that is told to stop names the running case, and kills it.
mkfifo started
env CASES=A.LeavesARankAndHangs STARTED="$PWD/started" "${run[@]}" --out=stopped cuda-1 >/dev/null &
read -r <started
kill $!
! wait $! || fail "an interrupted run passed"
output=$(<stopped/summary.txt)
expect_output "INTERRUPTED A.LeavesARankAndHangs"
expect_rank_to_die

# A shard runs alone, and adds to the results of earlier ones. The user's number of queues is kept.
many="$(printf "A.Passes%d " {1..19}) A.PrintsTheVariable"
expect_status 0 CASES="$many" "${run[@]}" --out="two runs" cuda-2
expect_status 0 CASES="$many" CUDA_DEVICE_MAX_CONNECTIONS=1 "${run[@]}" --out="two runs" cuda-2
output=$(cat "two runs"/{summary,log}.txt)
expect_output "CONNECTIONS is not set" "cuda-2: 1 passed" "CONNECTIONS is 1" "queues: none" "queues: 1"

# Without NCCL, only the cases that need it fail.
mkdir no_nccl
for tool in python python3 ldconfig; do ln -s /bin/true "no_nccl/$tool"; done
expect_status 1 CASES="NcclTest.Passes A.Passes/ShmOnGpu" PATH="$PWD/no_nccl:$PATH" fake/run nccl-1 shm-1
expect_output "NCCL was not found" "FAILED NcclTest.Passes (not run" "passed A.Passes/ShmOnGpu"

for argument in no-such-shard --no-such-option --case-seconds=0 --out=/dev/null/folder; do
  expect_status 1 "${run[@]}" "$argument"
  [[ $output != *"===="* ]] || fail "$argument ran a shard: $output"
done
