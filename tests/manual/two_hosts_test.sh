#!/usr/bin/env bash
# Trains on two hosts with two ranks each. The hosts are network namespaces joined by a virtual
# cable, inside a namespace of this test's own, so nothing of the machine's network changes.
set -euo pipefail

if [[ ${1:-} != --inside ]]; then
  # shellcheck source=tools/setup.sh
  source tools/setup.sh
  install_packages iproute2 util-linux
  exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc "$0" --inside
fi
PATH=$PATH:/usr/sbin

# This shell is the first host.
unshare --net sleep infinity &
second=$!
while [[ /proc/$second/ns/net -ef /proc/self/ns/net ]]; do sleep 0.01; done
on_second() {
  nsenter "--net=/proc/$second/ns/net" "$@"
}
ip link add near type veth peer name far netns "$second"
ip -batch - <<<$'link set lo up\nlink set near up\naddress add 10.77.0.1/24 dev near'
on_second ip -batch - <<<$'link set lo up\nlink set far up\naddress add 10.77.0.2/24 dev far'
ip address add fd77::1/64 dev near nodad
on_second ip address add fd77::2/64 dev far nodad

bytes_sent() {
  awk '$1 == "near:" { print $10 }' /proc/net/dev
}

# Runs a command as four ranks, the odd ones on the second host, and prints rank 0's output.
four_ranks() {
  local rank pids=()
  for rank in 0 1 2 3; do
    local host=(env)
    ((rank % 2 == 0)) || host=(on_second env)
    "${host[@]}" RANK=$rank WORLD_SIZE=4 MASTER_PORT=29500 timeout 200 "$@" &
    pids+=($!)
  done
  for rank in 0 1 2 3; do wait "${pids[rank]}"; done
}

report=$TEST_TMPDIR/report.json
declare -A sent
export MASTER_ADDR=10.77.0.1
for backend in default gloo; do
  before=$(bytes_sent)
  rm -f "$report"
  four_ranks examples/train/train --epochs=1 "--report=$report" "--backend=${backend#default}"
  grep -E '"replicas_identical": ?true' "$report"
  grep -E '"test_accuracy": ?0\.[789]' "$report"
  sent[$backend]=$(($(bytes_sent) - before))
  echo "$backend: ${sent[$backend]} bytes crossed from the first host"
done
# One rank of each host crosses instead of both, which halves the bytes.
((sent[default] * 10 < sent[gloo] * 6))

bench=(tools/collective_bench/collective_bench --collective=broadcast --sizes=16777216)
MASTER_ADDR=fd77::1 four_ranks "${bench[@]}" >"$TEST_TMPDIR/over IPv6"
grep 'on 4 ranks over hybrid' "$TEST_TMPDIR/over IPv6"
