# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with tests/engines
# A Podman with no images but ours and no way to pull any.

# The command that images get. It lets one hold a pod open.
IMAGE_COMMAND='CMD ["sleep", "2147483647"]'

set_up_podman() {
    local name=${runtime##*/} image files processes
    # Podman's own defaults raise the hard limits, which root may lack the capability for.
    files=$(ulimit -Hn) processes=$(ulimit -Hu)
    [[ $processes != unlimited && $processes -lt 8192 ]] || processes=8192
    mkdir -p /etc/containers
    cat >/etc/containers/containers.conf <<END
[containers]
default_ulimits = ["nofile=$files:$files", "nproc=$processes:$processes"]
dns_servers = ["10.88.0.1"] # otherwise public resolvers are filled in
http_proxy = false
log_driver = "k8s-file"

[network]
network_backend = "netavark"

[engine]
cgroup_manager = "$driver"
events_logger = "file"
infra_image = "localhost/busybox"
lock_type = "file" # the default is shared memory, which is machine-wide
pull_policy = "never"
runtime = "$name"
runtime_supports_json = ["$name"]

[engine.runtimes]
"$name" = ["$runtime"]
END
    cat >/etc/containers/storage.conf <<END
[storage]
driver = "overlay"
graphroot = "/var/lib/containers/storage"
runroot = "/run/containers/storage"
END
    # Podman reads Docker's client settings too.
    export DOCKER_CONFIG=$state/docker-client
    mkdir "$DOCKER_CONFIG"
    echo '{}' >"$DOCKER_CONFIG/config.json"
    # A health check's timer would run outside these namespaces.
    export DISABLE_HC_SYSTEMD=true

    for image in "${!tarballs[@]}"; do
        (in_cgroup "${as_user[@]}" podman import --quiet --change "$IMAGE_COMMAND" "${tarballs[$image]}" "$image") \
            </dev/null &>"$state/import.log" || die "podman cannot import $image: $(<"$state/import.log")"
    done
    podman_ready=yes
}

remove_podman_containers() {
    local list=/var/lib/containers/storage
    [ "$rootless" = no ] || list=$state/home/.local/share/containers/storage
    # Starting podman takes seconds under emulation, so look before asking it.
    compgen -G "$list/*-containers/*/userdata" || return 0
    (in_cgroup timeout -k 5 120 "${as_user[@]}" podman pod rm --all --force --time 0)
    (in_cgroup timeout -k 5 120 "${as_user[@]}" podman rm --all --force --time 0)
}
