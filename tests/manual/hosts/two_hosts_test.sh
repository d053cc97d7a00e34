#!/usr/bin/env bash
# Tests a job that spans two simulated hosts with two ranks each. Training must work on the default
# backend, which is hybrid there, and on Gloo, and hybrid must send fewer bytes between the hosts.
set -euo pipefail

# shellcheck source=tests/manual/hosts/two_hosts.sh
source tests/manual/hosts/two_hosts.sh
trap 'cat "$TEST_TMPDIR"/rank*' EXIT

report=$TEST_TMPDIR/report.json
declare -A sent
for backend in default gloo; do
  before=$(bytes_sent)
  rm -f "$report"
  four_ranks examples/train/train --epochs=1 "--report=$report" "--backend=${backend#default}"
  grep -E '"replicas_identical": ?true' "$report"
  grep -E '"test_accuracy": ?0\.[789]' "$report"
  sent[$backend]=$(($(bytes_sent) - before))
  echo "$backend: ${sent[$backend]} bytes crossed from the first host"
done
# With hybrid, only one rank of each host uses the link, which about halves the bytes.
((sent[default] * 10 < sent[gloo] * 6))

# The hybrid backend must also work over IPv6.
MASTER_ADDR=fd77::1 four_ranks tools/collective_bench/collective_bench --collective=broadcast --sizes=16777216
grep -q 'on 4 ranks over hybrid' "$TEST_TMPDIR/rank 0"
