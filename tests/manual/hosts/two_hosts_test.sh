#!/usr/bin/env bash
# Tests a job that spans two simulated hosts with two ranks each. Training must work on the default
# backend, which is hybrid there, and on tcp and Gloo, and hybrid must send fewer bytes between the hosts.
set -euo pipefail

# shellcheck source=tests/manual/hosts/two_hosts.sh
source tests/manual/hosts/two_hosts.sh
trap 'cat "$TEST_TMPDIR"/rank*' EXIT

report=$TEST_TMPDIR/report.json
declare -A sent
for backend in default tcp gloo; do
  before=$(bytes_sent)
  rm -f "$report"
  four_ranks examples/train/train --epochs=1 "--report=$report" "--backend=${backend#default}"
  grep -E '"replicas_identical": ?true' "$report"
  grep -E '"test_accuracy": ?0\.[789]' "$report"
  sent[$backend]=$(($(bytes_sent) - before))
  echo "$backend: ${sent[$backend]} bytes crossed from the first host"
done
# With hybrid, each element crosses the link once in each direction, and otherwise twice.
((sent[default] * 10 < sent[tcp] * 6))

# With a host for each rank, the default is tcp.
bench=(timeout 100 tools/collective_bench/collective_bench --sizes=8)
on_second env RANK=1 WORLD_SIZE=2 "${bench[@]}" &
RANK=0 WORLD_SIZE=2 "${bench[@]}" | grep 'on 2 ranks over tcp'
wait $!
train=(timeout 100 examples/train/train --epochs=1 "--report=$report")
rm "$report"
on_second env RANK=1 WORLD_SIZE=2 "${train[@]}" &
RANK=0 WORLD_SIZE=2 "${train[@]}"
wait $!
grep -E '"replicas_identical": ?true' "$report"

# A group may have more ranks than a listener's backlog holds.
echo 4 >/proc/sys/net/core/somaxconn
for backend in shm tcp hybrid; do
  (unset MASTER_ADDR MASTER_PORT && "${bench[@]}" --ranks=24 "--backend=$backend")
done
echo 4096 >/proc/sys/net/core/somaxconn

# The hybrid backend must also work over IPv6.
MASTER_ADDR=fd77::1 four_ranks tools/collective_bench/collective_bench --collective=broadcast --sizes=16777216
grep -q 'on 4 ranks over hybrid' "$TEST_TMPDIR/rank 0"
