#!/usr/bin/env bash
# Tests Tandem with the real programs that it must work with: PyTorch's TCPStore, as client and as
# server, and the launchers torchrun, Open MPI and MPICH, which each run examples/train. It installs
# them if need be.
set -euo pipefail

# shellcheck source=tools/setup.sh
source tools/setup.sh
torch=$(conda_prefix "$PYTORCH_PACKAGE")
open_mpi=$(conda_prefix openmpi=5.0.11)
mpich=$(conda_prefix mpich=5.0.2)
report=$TEST_TMPDIR/report.json
train=("$PWD/examples/train/train" --epochs=1 "--report=$report")

# Prints a loopback port that is free at the moment.
free_port() {
  "$torch/bin/python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

# Runs a command, and checks that it left a report of identical replicas and a good accuracy.
trains() {
  echo "==== $*"
  rm -f "$report"
  timeout 200 "$@"
  "$torch/bin/python" -c '
import json, sys
report = json.load(open(sys.argv[1]))
assert report["replicas_identical"] and report["test_accuracy"] > 0.75, report' "$report"
}

echo "==== the store"
"$torch/bin/python" tests/manual/pytorch/pytorch_store.py tools/store_server/store_server tests/manual/store_client

# This wrapper makes torchrun restart the job. In the first attempt, it kills rank 1 after one
# epoch, which leaves the group's keys in the store. The second attempt must work despite them.
cat >"$TEST_TMPDIR/flaky" <<'END'
#!/usr/bin/env bash
((TORCHELASTIC_RESTART_COUNT == 0)) || exec "$@"
if ((RANK == 0)); then
  stdbuf -oL "$@" --epochs=1000 >"$TEST_TMPDIR/first attempt"
else
  "$@" --epochs=1000 &
  until grep -qs 'epoch 1/' "$TEST_TMPDIR/first attempt"; do sleep 0.1; done
  kill -KILL $!
fi
exit 1
END
chmod +x "$TEST_TMPDIR/flaky"

for backend in shm gloo; do
  export TANDEM_BACKEND=$backend
  rm -f "$TEST_TMPDIR/first attempt"
  trains "$torch/bin/python" -m torch.distributed.run --nproc-per-node=2 --max-restarts=1 \
    --master-addr=127.0.0.1 "--master-port=$(free_port)" --no-python "$TEST_TMPDIR/flaky" "${train[@]}"
  grep 'epoch 1/1000' "$TEST_TMPDIR/first attempt"
  trains env MASTER_ADDR=127.0.0.1 "MASTER_PORT=$(free_port)" \
    "$open_mpi/bin/mpiexec" --allow-run-as-root --oversubscribe -n 2 "${train[@]}"
  trains env MASTER_ADDR=127.0.0.1 "MASTER_PORT=$(free_port)" "$mpich/bin/mpiexec" -n 2 "${train[@]}"
done
