#!/usr/bin/env bash
# Compares the losses and gradients of a small language model in Tandem with those that PyTorch
# computes from the same weights. It installs PyTorch if need be.
set -euo pipefail

# shellcheck source=tools/setup.sh
source tools/setup.sh
torch=$(conda_prefix "$PYTORCH_PACKAGE")
tests/manual/language_model | "$torch/bin/python" tests/manual/pytorch/language_model.py
