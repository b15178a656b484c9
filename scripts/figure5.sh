#!/usr/bin/env bash
# Figure 5: PGD-10 on CIFAR-10.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of figure5 --eps 0.25 0.5 1 2 4 8 --step-size 0.003 # the paper's step
finish figure5
