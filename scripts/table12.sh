#!/usr/bin/env bash
# Table 12: ExLG's language model.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of table12
finish table12
