#!/usr/bin/env bash
# Table 3: continual learning on Seq-CIFAR10, Seq-TinyImageNet and DN4IL.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of table3
finish table3
