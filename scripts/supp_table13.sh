#!/usr/bin/env bash
# Supplement, Table 13: few labels on Aircraft, Cars and CUB, and Office-Home, by language model.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of supp_table13
finish supp_table13
