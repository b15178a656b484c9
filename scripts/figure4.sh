#!/usr/bin/env bash
# Figure 4: stylised TinyImageNet. The paper preset needs paintings: STYLES=DIR or --styles DIR.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of figure4 --alphas 0.2 0.5 0.7 ${STYLES:+--styles "$STYLES"}
finish figure4
