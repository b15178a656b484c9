#!/usr/bin/env bash
# Supplement, Table 10: single-source generalisation on DomainNet.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of supp_table10
finish supp_table10
