#!/usr/bin/env bash
# Table 11: ExLG's descriptions.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of table11
finish table11
