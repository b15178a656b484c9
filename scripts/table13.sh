#!/usr/bin/env bash
# Table 13: ImLG's language model.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of table13
finish table13
