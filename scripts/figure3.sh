#!/usr/bin/env bash
# Figure 3: Grad-CAM on Skewed-CelebA.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of figure3
finish figure3
