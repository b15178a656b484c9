#!/usr/bin/env bash
# Figure 8: activations after each block of ViT-Tiny.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of figure8
finish figure8
