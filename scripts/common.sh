# shellcheck shell=bash
# Sourced by the other scripts.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=${RSFAB_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/rsfab}
# shellcheck disable=SC2034 # Read by the scripts that source this one.
readonly repo tools

say() {
    echo "${0##*/}: $*" >&2
}

die() {
    say "$@"
    exit 1
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die "there is no sudo here; run this as root, then try again: $*"
    fi
}

# Installs those of the named Debian packages that are missing.
install_packages() {
    if ! command -v apt-get >/dev/null; then
        say "there is no apt here; assuming that the equivalents of these are installed: $*"
        return
    fi
    local package missing=()
    for package; do
        if [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
            missing+=("$package")
        fi
    done
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
}
