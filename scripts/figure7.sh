#!/usr/bin/env bash
# Figure 7: plasticity and stability on Seq-CIFAR10.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of figure7
finish figure7
