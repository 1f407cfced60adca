//! The Debian package in `$TEST_DEB`, from its installation to its removal. Run under `tests/engines`.

use pvisor_blackbox::Scene;

/// All that the package and `setup` write stays in a mount namespace.
const LIFE: &str = r#"
eval "$PRELUDE"
for dir in /etc /usr /var/lib/dpkg; do
    mkdir -p ".$dir/upper" ".$dir/work"
    [ $dir != /etc ] || { cp -a /etc ./etc/copy; mount --bind ./etc/copy /etc; continue; }
    mount -t overlay -o "lowerdir=$dir,upperdir=.$dir/upper,workdir=.$dir/work" overlay "$dir"
done
cd /
sed -i '/^kernel /d' /etc/pvisor/config.toml
sed -i '/^"pvisor" = /d' /etc/containers/containers.conf; grep -q '^runtime = "pvisor"' /etc/containers/containers.conf
mkdir -p /etc/docker; echo '{"mtu": 1400}' >/etc/docker/daemon.json
install() { dpkg --log=/dev/null --no-triggers --path-include='*' -i "$TEST_DEB" >&2; }

install
(umask 077; /usr/bin/pvisor setup) | grep kernel:
find /etc/containers/containers.conf.d ! -perm -o=r
command podman --runtime pvisor run -d --name "$N" --label "$N" --cgroup-parent "$TEST_CGROUP_PARENT" busybox >&2
podman exec "$N" sh -c 'echo before >/dev/shm/note; uname -r | grep -o pvisor'
install
podman exec "$N" cat /dev/shm/note
podman rm -f -t 0 "$N" >&2
zcat /usr/share/man/man1/pvisor-fork.1.gz | grep -c 'share\\-volumes' | sed 's/^[1-9].*/manual/'
bash -c '. /usr/share/bash-completion/completions/pvisor; complete -p pvisor' | grep -o _pvisor
grep -o /usr/bin/pvisor /lib/systemd/system/pvisor-snapshotter.service

dpkg --log=/dev/null --no-triggers -r pvisor >&2
grep -rls /usr/bin/.*pvisor /etc/docker /etc/containers /etc/containerd || :
jq -c . /etc/docker/daemon.json
containerd config dump >/dev/null
podman run --rm busybox uname -r | diff - <(uname -r)
"#;

#[test]
fn it_runs_a_container_through_an_upgrade_and_leaves_the_engines_working() {
    let scene = Scene::default();
    std::fs::write(scene.dir().join("life"), LIFE).unwrap();
    let wanted = "kernel: the package's, /usr/lib/pvisor/vmlinux\npvisor\nbefore\nmanual\n_pvisor\n\
        /usr/bin/pvisor\n{\"mtu\":1400,\"runtimes\":{}}";
    scene.sh("unshare -m --propagation slave bash life").prints(wanted);
}
