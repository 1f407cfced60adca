# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with tests/engines
# Makes the private namespaces look like a machine of their own, so that default paths work.

# Otherwise mount keeps notes in the real /run.
mount() { command mount --no-mtab "$@"; }

# shadow DIR: keeps changes to DIR in this namespace.
shadow() {
    local layer=/run/engines/layers$1
    [ ! -d "$layer" ] || return 0
    mkdir -p "$layer/upper" "$layer/work"
    mount -t overlay -o "lowerdir=$1,upperdir=$layer/upper,workdir=$layer/work" overlay "$1"
}

make_private_machine() {
    local service
    chmod 755 "$state"
    mount --bind "$state" "$state" # so that one unmount takes everything below with it
    mkdir "$state/run" "$state/containers"
    mount -t tmpfs -o mode=755 tmpfs "$state/run"
    mkdir -p "$state"/run/{lock,engines/bin}
    if [ "$driver" = systemd ]; then
        for service in systemd dbus; do
            mount --mkdir --bind "/run/$service" "$state/run/$service"
        done
    fi
    mount --rbind "$state/run" /run

    # The source is opened first, because it may itself be under /etc.
    [ -z "${PVISOR_CONFIG:-}" ] || {
        : >/run/engines/config.toml
        mount --bind "$PVISOR_CONFIG" /run/engines/config.toml
    }
    shadow /etc
    [ -z "${PVISOR_CONFIG:-}" ] || {
        install -D -m 644 /run/engines/config.toml /etc/pvisor/config.toml
        # The copy stays for a user who may not read the original.
        [ "$rootless" = yes ] || mount --bind /run/engines/config.toml /etc/pvisor/config.toml
        # That user's templates go to the default place, in a home that is private.
        [ "$rootless" = no ] || sed -i '/^template_dir *=/d' /etc/pvisor/config.toml
        export PVISOR_CONFIG=/etc/pvisor/config.toml
    }
    rm -rf /etc/resolv.conf /etc/containers/containers.conf.d /etc/containers/networks /etc/docker
    echo 'nameserver 127.0.0.1' >/etc/resolv.conf
    [ -s /etc/hosts ] || echo '127.0.0.1 localhost' >/etc/hosts

    [ -d /var/lib/containers ] || shadow /var/lib
    mount --mkdir --bind "$state/containers" /var/lib/containers
    [ -d /var/cache/pvisor ] || shadow /var/cache
    mkdir "$state/cache"
    mount --mkdir --bind "$state/cache" /var/cache/pvisor
    mkdir -m 1777 "$state/tmp"
    export TMPDIR=$state/tmp
    ip link set lo up
    # make_user does this itself, after binds that must not propagate.
    [ "$rootless" = yes ] || mount --make-rshared /
}

# Prints the topmost directory above a path that other users may not enter, if there is one.
closed_ancestor() {
    local directory=${1%/*} ancestors=()
    while [ -n "$directory" ]; do
        ancestors=("$directory" "${ancestors[@]}")
        directory=${directory%/*}
    done
    ((${#ancestors[@]} == 0)) || find "${ancestors[@]}" -maxdepth 0 ! -perm -o=x -print -quit
}

# bind_at SOURCE TARGET, for a file or a directory.
bind_at() {
    if [ -d "$1" ]; then mkdir -p "$2"; elif [ ! -e "$2" ]; then install -D /dev/null "$2"; fi
    mount --rbind "$1" "$2"
}

# reveal PATH...: lets other users reach these paths. A closed directory on the way, such as a
# home, is replaced by one that holds nothing else.
reveal() {
    local path closed
    local -A stand_ins=()
    for path; do
        [ -e "$path" ] || continue
        path=$(realpath "$path")
        closed=$(closed_ancestor "$path")
        [ -n "$closed" ] || continue
        stand_ins[$closed]=/run/engines/revealed$closed
        bind_at "$path" "/run/engines/revealed$path"
    done
    for closed in "${!stand_ins[@]}"; do
        mount --rbind "${stand_ins[$closed]}" "$closed"
    done
}

# Covers a device node with one that anybody may open.
open_device() {
    [ -c "$1" ] || return 0
    cp -a "$1" /run/engines/
    chmod 666 "/run/engines/${1##*/}"
    mount --bind "/run/engines/${1##*/}" "$1"
}

# make_user CMD: an unprivileged user who can reach CMD, the runtime and the guest kernel.
make_user() {
    local id=24680 home=$state/home kernel='' device
    while getent passwd "$id" >/dev/null || getent group "$id" >/dev/null; do id=$((id + 1)); done
    echo "$TEST_USER:x:$id:$id::$home:/bin/sh" >>/etc/passwd
    echo "$TEST_USER:x:$id:" >>/etc/group
    echo "$TEST_USER:1000000000:65536" | tee /etc/subuid >/etc/subgid
    install -d -o "$id" -g "$id" -m 711 "$home"
    install -d -o "$id" -g "$id" -m 700 "/run/user/$id"
    delegate_cgroup "$id"
    for device in /dev/kvm /dev/net/tun /dev/fuse; do open_device "$device"; done

    [ ! -f /etc/pvisor/config.toml ] || kernel=$(sed -n 's/^kernel *= *"\(.*\)".*/\1/p' /etc/pvisor/config.toml)
    reveal "$REPO" "$PWD" "$CACHE" "$state" "$runtime" "$kernel" "$(PATH=$caller_path type -P -- "$1" || :)"
    mount --make-rshared /

    as_user=(
        setpriv --reuid "$id" --regid "$id" --clear-groups --
        env -u XDG_CONFIG_HOME -u XDG_DATA_HOME -u XDG_CACHE_HOME "HOME=$home" "USER=$TEST_USER"
        "LOGNAME=$TEST_USER" "XDG_RUNTIME_DIR=/run/user/$id" "PVISOR_CACHE=$CACHE"
    )
    # Podman goes back to its working directory by name.
    "${as_user[@]}" test -x "$PWD" || cd "$home" || return
}
