#!/usr/bin/env bash
# Figure 6: accuracy by task on Seq-CIFAR10.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of figure6
finish figure6
