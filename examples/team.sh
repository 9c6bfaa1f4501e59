#!/bin/sh
# Sends a sweep to a Ray cluster, follows it, and fetches the tables: sh team.sh http://head:8265
set -eu
sweep="$(dirname "$0")/sweep.toml"

lowlands run "$sweep" --dry-run
lowlands submit "$sweep" --address "$1" --out results/sweep
lowlands status results/sweep
lowlands logs results/sweep --follow
lowlands fetch results/sweep
lowlands compare results/sweep
