# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with tests/engines
# A containerd on its default socket, with the runtime's shim. Its handler `pvisor` is that shim too.
# Unless the runtime is runc, its snapshotter runs as well, and Kubernetes uses that.

# import_image NAME TARBALL: as localhost/NAME:1
import_image() {
    local directory=$state/image digest
    mkdir "$directory"
    ln -s "$2" "$directory/layer.tar"
    digest=$(sha256sum <"$2")
    cat >"$directory/config.json" <<END
{"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": ["sha256:${digest%% *}"]},
 "config": {"Cmd": ["sleep", "2147483647"], "Env": ["PATH=/usr/bin:/bin"]}}
END
    echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"localhost/$1:1\"], \"Layers\": [\"layer.tar\"]}]" \
        >"$directory/manifest.json"
    tar -chC "$directory" manifest.json config.json layer.tar | ctr images import - >/dev/null
    rm -r "$directory"
}

start_containerd() {
    local image shim=${runtime%/*}/containerd-shim-pvisor-v2 disabled='"io.containerd.grpc.v1.cri",'
    export CONTAINERD_NAMESPACE=k8s.io TEST_SHIM=io.containerd.pvisor.v2
    if [ "${runtime##*/}" = runc ]; then
        TEST_SHIM=io.containerd.runc.v2 shim=/usr/bin/containerd-shim-runc-v2
    fi
    [ -x "$shim" ] || die "there is no shim at $shim; build the whole workspace"
    [ "$kubernetes" = no ] || disabled=''
    {
        cat <<END
root = "$state/containerd"
disabled_plugins = [$disabled "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.zfs"]
END
        sed "s|io.containerd.pvisor.v2|$TEST_SHIM|; s|^runtime_path = .*|runtime_path = \"$shim\"|" \
            "$REPO/integration/containerd/config.toml"
        cat <<END
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:1"
restrict_oom_score_adj = true # root may lack the capability to lower it
disable_apparmor = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$state/cni" }
END
        [ "${runtime##*/}" = runc ] || cat "$REPO/integration/containerd/snapshotter.toml"
    } >"$state/containerd.toml"
    if [ "${runtime##*/}" != runc ]; then
        image_service=unix:///run/pvisor-images/snapshotter.sock
        start_daemon "$runtime" snapshotter --dir "$state/containerd/io.containerd.snapshotter.v1.pvisor"
        await_daemon "${runtime##*/}" test -S "${image_service#unix://}"
    fi
    PATH=${shim%/*}:$PATH start_daemon containerd --config "$state/containerd.toml"
    await_daemon containerd test -S /run/containerd/containerd.sock
    for image in "${!tarballs[@]}"; do import_image "$image" "${tarballs[$image]}"; done
}
