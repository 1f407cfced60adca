# shellcheck shell=bash
# shellcheck disable=SC2034 # the variables are for the scripts that source this
# What the scripts in scripts/ and tests/ share. Source it.

REPO=$(readlink -f "${BASH_SOURCE[0]%/*}/..")
CACHE=$(readlink -m "${PVISOR_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pvisor}")
# Where administration tools are. An ordinary user's PATH lacks half of it.
SYSTEM_PATH=/usr/sbin:/usr/bin:/sbin:/bin
# The status that `die` exits with. Wrappers of other commands set one that those rarely use.
DIE_STATUS=1

say() { echo "${0##*/}: $*" >&2; }

die() {
    say "$@"
    exit "$DIE_STATUS"
}

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

# Prints a short hash of stdin.
digest() { sha256sum | cut -c-16; }

# A software KVM has a /dev/kvm too, but no CPU flag, and cannot run a stock guest.
has_hardware_kvm() { [ -c /dev/kvm ] && grep -qE '^flags.* (vmx|svm)( |$)' /proc/cpuinfo; }

# as_root CMD...: runs CMD as root, with this user's environment and cache.
as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        type -P sudo >/dev/null || die "$1 needs root, and sudo is not installed; run this as root"
        mkdir -p "$CACHE"
        sudo --preserve-env env "PATH=$PATH" "PVISOR_CACHE=$CACHE" "$@"
    fi
}

# become_root ARG...: unless this is root, runs the script again as root and exits as that did.
become_root() {
    ((EUID != 0)) || return 0
    as_root "$0" "$@"
    exit
}

# needs GROUP...: installs what is missing of these groups of scripts/install-deps.
needs() { "$REPO/scripts/install-deps" "$@" </dev/null >&2; }

# unpack_source PACKAGE DIR: puts a Debian source package in DIR, and leaves apt's own lists alone.
unpack_source() {
    local options=(-qq -o "Dir::Etc::SourceList=$2/sources.list" -o Dir::Etc::SourceParts=/nonexistent
        -o "Dir::State::Lists=$2/lists" -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache= -o APT::Sandbox::User=root)
    mkdir -p "$2/lists/partial"
    # shellcheck disable=SC2016 # apt expands these
    apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' 'Label: Debian' 'Identifier: Packages' |
        sort -u >"$2/sources.list"
    (cd "$2" && apt-get "${options[@]}" update && apt-get "${options[@]}" source "$1" >/dev/null) >&2 ||
        { rm -rf "$2"; die "cannot download the source package $1; run apt-get update and try again"; }
}
