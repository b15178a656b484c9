#!/usr/bin/env bash
# Table 8: ResNet-50 on CIFAR-10 and Skewed-CelebA.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of table8
finish table8
