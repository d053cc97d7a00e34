#!/usr/bin/env bash
# Runs a command as the ranks of a job on simulated hosts, and fails if any rank fails.
#
#   on_hosts.sh BITS_PER_SECOND HOSTS RANKS_PER_HOST COMMAND...
#
# Each host is a network namespace with consecutive ranks, and a virtual Ethernet link to a bridge.
# A token bucket limits each direction of each link to the given rate, which counts the packets'
# headers too. Everything is inside namespaces of its own, so the machine's network does not change.
set -euo pipefail
PATH=$PATH:/usr/sbin

fail() {
  echo "on_hosts.sh: $*" >&2
  exit 1
}

if [[ ${1:-} != --inside ]]; then
  (($# >= 4)) || fail "usage: on_hosts.sh BITS_PER_SECOND HOSTS RANKS_PER_HOST COMMAND..."
  # shellcheck source=tools/setup.sh
  source "$(dirname "${BASH_SOURCE[0]}")/../../setup.sh"
  install_packages iproute2 util-linux
  isolated=(unshare --map-root-user --net --pid --fork --kill-child --mount-proc)
  "${isolated[@]}" true ||
    fail "this machine does not permit the user, network and process namespaces that simulate" \
      "hosts. See the sysctl user.max_user_namespaces, or the container's security settings."
  exec "${isolated[@]}" "$0" --inside "$@"
fi
rate=$2 hosts=$3 ranks_per_host=$4
shift 4

# This is the first process of its namespace, so all the others end when it does.
trap 'exit 130' INT TERM

# At 1 Gbit/s the bucket holds 2 ms of traffic. That covers a late timer on a busy machine, and is
# little beside a transfer of many megabytes. The queue is like a switch's buffer.
bucket=(root tbf rate "${rate}bit" burst 256kb latency 10ms)

ip link add switch up type bridge || fail "cannot make a bridge; the kernel may lack the module"
ranks=()
namespaces=()
for ((host = 0; host < hosts; ++host)); do
  # This idle process holds the host's namespace. Wait until it has entered it.
  unshare --net sleep infinity &
  holder=$!
  while [[ /proc/$holder/ns/net -ef /proc/self/ns/net ]]; do sleep 0.01; done
  namespaces+=("--net=/proc/$holder/ns/net")
  ip link add "port$host" up master switch type veth peer name uplink netns "$holder"
  nsenter "${namespaces[host]}" ip -batch - <<END
link set lo up
link set uplink up
address add 10.77.0.$((host + 1))/24 dev uplink
END
  tc qdisc add dev "port$host" "${bucket[@]}" || fail "cannot shape a link; the kernel may lack tbf"
  nsenter "${namespaces[host]}" tc qdisc add dev uplink "${bucket[@]}"
done

export MASTER_ADDR=10.77.0.1 MASTER_PORT=29500 WORLD_SIZE=$((hosts * ranks_per_host))
for ((rank = 0; rank < WORLD_SIZE; ++rank)); do
  RANK=$rank nsenter "${namespaces[rank / ranks_per_host]}" timeout 300 "$@" &
  ranks+=($!)
done
for pid in "${ranks[@]}"; do wait "$pid"; done
