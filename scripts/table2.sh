#!/usr/bin/env bash
# Table 2: shortcut learning on Tinted-CIFAR10 and Skewed-CelebA.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of table2
finish table2
