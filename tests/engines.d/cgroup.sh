# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with tests/engines
# The cgroup that holds everything tests/engines starts, on cgroup v1, hybrid or v2.

# name_cgroup UNIQUE_WORD
name_cgroup() {
    if [ "$driver" = systemd ]; then
        export TEST_CGROUP_PARENT=pvisortest$1.slice # a dash would nest it
        cgroup=/$TEST_CGROUP_PARENT
    else
        export TEST_CGROUP_PARENT=/pvisor-test-$1
        cgroup=$TEST_CGROUP_PARENT
    fi
    mapfile -t hierarchies < <(findmnt -rnt cgroup,cgroup2 -o TARGET)
    # One hierarchy is enough to find our own processes again.
    own_cgroup=/sys/fs/cgroup/pids$cgroup/engines
    [ ! -e /sys/fs/cgroup/cgroup.controllers ] || own_cgroup=/sys/fs/cgroup$cgroup/engines
}

make_cgroup() {
    local controller
    [ "$driver" = cgroupfs ] || return 0
    mkdir -p "$own_cgroup"
    [ -e /sys/fs/cgroup/cgroup.controllers ] || return 0
    for controller in $(<"/sys/fs/cgroup$cgroup/cgroup.controllers"); do
        echo "+$controller" >"/sys/fs/cgroup$cgroup/cgroup.subtree_control"
    done
}

# delegate_cgroup UID
delegate_cgroup() {
    mkdir -p "${hierarchies[@]/%/$cgroup}"
    chown -R "$1:$1" "${hierarchies[@]/%/$cgroup}"
}

# in_cgroup CMD...: replaces the calling subshell with CMD, inside the cgroup.
in_cgroup() {
    [ "$driver" = cgroupfs ] || exec systemd-run --quiet --collect --scope --slice "$TEST_CGROUP_PARENT" -- "$@"
    echo "$BASHPID" >"$own_cgroup/cgroup.procs"
    exec "$@"
}

find_in_cgroup() { find "${hierarchies[@]/%/$cgroup}" "$@" 2>/dev/null; }

remove_cgroup() {
    local pids file deadline=$((SECONDS + 30))
    while ((SECONDS < deadline)); do
        mapfile -t pids < <(find_in_cgroup -name cgroup.procs -exec cat {} +)
        ((${#pids[@]} == 0)) || kill -KILL "${pids[@]}" 2>/dev/null
        # On cgroup v1 a frozen process does not die.
        for file in $(find_in_cgroup -name freezer.state); do echo THAWED >"$file"; done
        [ "$driver" = cgroupfs ] || systemctl --quiet stop "$TEST_CGROUP_PARENT"
        find_in_cgroup -depth -type d -delete
        [ -n "$(find_in_cgroup -maxdepth 0)" ] || return 0
        sleep 0.05
    done
    say "cannot remove the cgroup $cgroup; these processes remain in it: ${pids[*]}"
}
