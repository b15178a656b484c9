#!/usr/bin/env bash
# Supplement, Table 12: vision and language models as teachers, on Office-Home.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of supp_table12
finish supp_table12
