#!/usr/bin/env bash
# Tests a network partition. Four ranks run collectives across two simulated hosts, and the link
# between the hosts is taken down mid-run. Each seed picks the backend, the collective, its size and
# the moment. Every rank must fail at its deadline, naming both ranks of the other host.
set -euo pipefail

# shellcheck source=tests/manual/hosts/two_hosts.sh
source tests/manual/hosts/two_hosts.sh

collectives=(allreduce broadcast allgather reducescatter alltoall)
for seed in {1..8}; do
  RANDOM=$seed
  backend=$( ((seed % 2)) && echo hybrid || echo gloo)
  size=$((4 << (RANDOM % 20)))
  bench=(tools/collective_bench/collective_bench "--backend=$backend" --timeout=2s
    "--collective=${collectives[RANDOM % 5]}" "--sizes=$(printf "$size,%.0s" {1..2000})$size")
  echo "==== seed $seed: $backend ${bench[3]} $size"
  ip link set near up
  before=$(bytes_sent)
  MASTER_PORT=$((29500 + seed)) four_ranks "${bench[@]}" &
  job=$!
  # Cut the link once it has carried far more bytes than start-up needs, so that collectives are
  # under way.
  enough=$((before + 200000 + RANDOM * 20))
  while (($(bytes_sent) < enough)); do sleep 0.01; done
  ip link set near down
  # The job must fail.
  ! wait $job || exit 1
  for rank in 0 1 2 3; do
    tail -1 "$TEST_TMPDIR/rank $rank"
    other=$((1 - rank % 2))
    grep -Eq "gave up after 2s: rank $other [^;]* cut off.*; rank $((other + 2)) [^;]* cut off[^;]*$" "$TEST_TMPDIR/rank $rank"
  done
done
