# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with tests/engines
# A containerd and a dockerd on their default sockets, which are under the private /run.
# Checkpoints are among the experimental features.

start_docker() {
    local name=${runtime##*/}
    [ "$name" != runc ] || name=tested # dockerd keeps that name for itself
    cat >"$state/containerd.toml" <<END
version = 2
root = "$state/containerd"
disabled_plugins = [
  "io.containerd.grpc.v1.cri",
  "io.containerd.internal.v1.opt",
  "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.zfs",
]
END
    mkdir /etc/docker
    cat >/etc/docker/daemon.json <<END
{
  "containerd": "/run/containerd/containerd.sock",
  "data-root": "$state/docker",
  "experimental": true,
  "storage-driver": "overlay2",
  "bip": "172.17.0.1/16",
  "dns": ["172.17.0.1"],
  "cgroup-parent": "$TEST_CGROUP_PARENT",
  "exec-opts": ["native.cgroupdriver=$driver"],
  "default-runtime": "$name",
  "runtimes": { "$name": { "path": "$runtime" } }
}
END
    # A newer client elsewhere on PATH may not speak this daemon's API.
    ln -s /usr/bin/docker /run/engines/bin/
    # BuildKit ignores the default runtime.
    export DOCKER_HOST=unix:///run/docker.sock DOCKER_BUILDKIT=0
    start_daemon containerd --config "$state/containerd.toml"
    await_daemon containerd test -S /run/containerd/containerd.sock
    start_daemon dockerd
}

finish_docker() {
    local image
    await_daemon dockerd grep -q 'API listen on' "$state/dockerd.log"
    for image in "${!tarballs[@]}"; do
        docker import --change "$IMAGE_COMMAND" - "$image" <"${tarballs[$image]}" >/dev/null
    done
    docker_ready=yes
}

remove_docker_containers() {
    compgen -G "$state/docker/containers/*" || return 0
    timeout 60 docker ps --all --quiet | xargs -r timeout 120 docker rm --force
}
