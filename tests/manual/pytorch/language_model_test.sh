#!/usr/bin/env bash
# A small language model's loss and gradients, against PyTorch's from the same weights.
set -euo pipefail

# shellcheck source=tools/setup.sh
source tools/setup.sh
torch=$(conda_prefix pytorch-cpu=2.14.1)
tests/manual/language_model | "$torch/bin/python" tests/manual/pytorch/language_model.py
