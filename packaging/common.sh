# shellcheck shell=bash
# Sourced by the packaging scripts.

source "$(dirname "${BASH_SOURCE[0]}")/../scripts/common.sh"

version() {
    sed -n '/^\[workspace.package\]/,/^$/s/^version = "\(.*\)"$/\1/p' "$repo/Cargo.toml"
}
