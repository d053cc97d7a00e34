# shellcheck shell=bash
# Simulates two hosts for a test script that sources this file. The hosts are network namespaces
# joined by a virtual Ethernet link, and the script carries on as the first of them:
#
#   first host, 10.77.0.1 and fd77::1, interface "near"
#   second host, 10.77.0.2 and fd77::2, interface "far"
#
# The script is restarted inside namespaces of its own, so the machine's network does not change.

if [[ ${1:-} != --inside ]]; then
  # shellcheck source=tools/setup.sh
  source tools/setup.sh
  install_packages iproute2 util-linux
  exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc "$0" --inside
fi
PATH=$PATH:/usr/sbin

# This idle process holds the second host's namespace. Wait until it has entered it.
unshare --net sleep infinity &
second=$!
while [[ /proc/$second/ns/net -ef /proc/self/ns/net ]]; do sleep 0.01; done
# Runs a command on the second host.
on_second() {
  nsenter "--net=/proc/$second/ns/net" "$@"
}
ip link add near type veth peer name far netns "$second"
ip -batch - <<<$'link set lo up\nlink set near up\naddress add 10.77.0.1/24 dev near'
on_second ip -batch - <<<$'link set lo up\nlink set far up\naddress add 10.77.0.2/24 dev far'
ip address add fd77::1/64 dev near nodad
on_second ip address add fd77::2/64 dev far nodad
export MASTER_ADDR=10.77.0.1 MASTER_PORT=29500

# Prints how many bytes the first host has sent over the link.
bytes_sent() {
  awk '$1 == "near:" { print $10 }' /proc/net/dev
}

# Runs a command as four ranks, the odd ones on the second host. Each rank's output goes to the file
# "$TEST_TMPDIR/rank N". Fails if any rank fails.
four_ranks() {
  local rank pids=() status=0
  for rank in 0 1 2 3; do
    local host=(env)
    ((rank % 2 == 0)) || host=(on_second env)
    "${host[@]}" RANK=$rank WORLD_SIZE=4 timeout 100 "$@" >"$TEST_TMPDIR/rank $rank" 2>&1 &
    pids+=($!)
  done
  for rank in 0 1 2 3; do wait "${pids[rank]}" || status=$?; done
  return $status
}
