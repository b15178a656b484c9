#!/usr/bin/env bash
# Table 4: ImLG's language model, with ViT-Tiny on CIFAR-10.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of table4
finish table4
