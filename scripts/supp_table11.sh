#!/usr/bin/env bash
# Supplement, Table 11: single-source generalisation on Office-Home, by language model.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of supp_table11
finish supp_table11
