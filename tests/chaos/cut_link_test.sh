#!/usr/bin/env bash
# Tests a network partition. Four ranks run collectives across two simulated hosts, and the link
# between the hosts is taken down mid-run. Each seed picks the backend, the collective, its size and
# the moment. Every rank must fail at its deadline, naming both ranks of the other host. With no
# deadline near, every rank must name that host within 15 s.
set -euo pipefail

# shellcheck source=tests/manual/hosts/two_hosts.sh
source tests/manual/hosts/two_hosts.sh

# Runs the command "${@:2}" as four ranks with the store on port $1, cuts the link, and waits for the
# job, which must fail. Sets `seconds` to how long that took after the cut.
run_and_cut() {
  ip link set near up
  # UCX ignores an interface until it is running, which may take a second.
  until [[ $(ip link show near) == *'state UP'* && $(on_second ip link show far) == *'state UP'* ]]; do
    sleep 0.05
  done
  # Cut the link once it has carried far more bytes than start-up needs, so that collectives are
  # under way.
  local enough=$(($(bytes_sent) + 200000 + RANDOM * 20))
  MASTER_PORT=$1 four_ranks "${@:2}" &
  local job=$!
  while (($(bytes_sent) < enough)); do
    kill -0 $job
    sleep 0.01
  done
  ip link set near down
  local start=$SECONDS
  ! wait $job || exit 1
  seconds=$((SECONDS - start))
}

collectives=(allreduce broadcast allgather reducescatter alltoall)
backends=(hybrid tcp gloo)
for seed in {1..9}; do
  RANDOM=$seed
  backend=${backends[seed % 3]}
  size=$((4 << (RANDOM % 20)))
  bench=(tools/collective_bench/collective_bench "--backend=$backend" --timeout=2s
    "--collective=${collectives[RANDOM % 5]}" "--sizes=$(printf "$size,%.0s" {1..2000})$size")
  echo "==== seed $seed: $backend ${bench[3]} $size"
  run_and_cut $((29500 + seed)) "${bench[@]}"
  for rank in 0 1 2 3; do
    tail -1 "$TEST_TMPDIR/rank $rank"
    other=$((1 - rank % 2))
    grep -Eq "gave up after 2s: rank $other [^;]* cut off.*; rank $((other + 2)) [^;]* cut off[^;]*$" "$TEST_TMPDIR/rank $rank"
  done
done

# UCX finds the interfaces in /sys, which shows a rank's own only if it is mounted afresh.
with_own_sys=(unshare --mount sh -c 'mount -t sysfs sysfs /sys && exec "$@"' sh)
port=29600
for backend in hybrid tcp ucx gloo; do
  run_and_cut $((++port)) "${with_own_sys[@]}" env UCX_TLS=tcp tools/collective_bench/collective_bench \
    "--backend=$backend" "--sizes=$(printf "65536,%.0s" {1..2000})65536"
  echo "==== $backend: the job ended $seconds s after the cut"
  for rank in 0 1 2 3; do
    tail -1 "$TEST_TMPDIR/rank $rank"
    other=$((1 - rank % 2))
    grep -q "which runs ranks $other, $((other + 2)), is down or cut off" "$TEST_TMPDIR/rank $rank"
  done
  ((seconds < 15))
done
