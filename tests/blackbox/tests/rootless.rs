//! An ordinary user's containers. Run under `tests/engines --rootless`.

use pvisor_blackbox::Scene;

#[test]
fn root_in_the_container_is_the_user_outside() {
    let scene = Scene::default();
    scene.sh("podman run --rm -v $PWD:/w busybox sh -c 'id -u; touch /w/root /w/other; chown 5:5 /w/other'").prints("0");
    scene.sh("[ $(stat -c %u root) = $UID ] && podman unshare stat -c %u other; podman unshare rm other").prints("5");
}

#[test]
fn keep_id_keeps_the_users_own_id() {
    let scene =
        Scene::after("touch mine; podman run -d --name $N --userns keep-id -v $PWD:/w busybox");
    let uid = scene.sh("id -u");
    scene
        .sh("podman exec $N sh -c 'touch /w/made; id -u; stat -c %u /w/mine'; stat -c %u made")
        .prints(&[uid.ok(); 3].join("\n"));
}

#[test]
fn exec_cp_stop_and_pods_work() {
    let scene = Scene::after(
        "echo in >given; podman pod create --name $N-pod; podman run -d --pod $N-pod --name $N busybox",
    );
    scene.sh("podman cp given $N:/; podman exec $N cat /given").prints("in");
    scene.sh("podman stop -t 0 $N >/dev/null; podman wait $N").prints("137");
}

#[test]
fn a_rootless_bundle_runs_without_an_engine() {
    let script = "mkdir rootfs; podman export $(podman create busybox) | tar -xC rootfs; $PVISOR_BIN spec --rootless
        jq '.process.terminal = false | .process.args = [\"stat\", \"-c\", \"%u\", \"/bin\"]' config.json >new; mv new config.json
        $PVISOR_BIN --root $PWD/state run $N";
    Scene::default().sh(script).prints("0");
}

mod vm {
    use pvisor_blackbox::{Registry, Scene, on_kvm};

    #[test]
    fn a_users_monitor_is_jailed_too() {
        let script = r#"podman run -d --name $N busybox >/dev/null
            id=$(podman inspect -f '{{.Id}}' $N); cd /proc/$(podman unshare $PVISOR_BIN inspect --json $id | jq .monitor_pid)
            podman unshare bash -euc 'cd $0
                for kind in ipc mnt pid uts; do [ $(readlink ns/$kind) != $(readlink /proc/self/ns/$kind) ]; done
                grep -hE "^(NoNewPrivs|Seccomp):" task/*/status | sort -u | cut -f2
                for held in $(grep -h ^CapPrm task/*/status | cut -f2); do echo $((0x$held & ~0x882814db)); done | sort -u
                ls root/proc/self; test ! -e root/etc/passwd -a ! -e root$HOME/.local' $PWD"#;
        Scene::default().sh(script).prints("1\n2\n0\nfd\ngid_map\npagemap\nuid_map");
    }

    #[test]
    fn an_image_mounts_in_podmans_namespace_and_is_spared_outside_it() {
        let (registry, scene) = (Registry::default(), Scene::default());
        let image = registry.publish_data("tar", "app");
        scene.sh(&format!("$PVISOR_BIN image mount {image}")).fails(1, &["podman unshare"]);
        let script = format!(
            "M=$(podman unshare $PVISOR_BIN image mount {image}); $PVISOR_BIN image gc --all --json | jq .freed
            podman run --rm --rootfs $M:O sh -c 'stat -c %a /tmp; grep /3$ data/sums | sha256sum -c'
            podman unshare $PVISOR_BIN image umount $M"
        );
        scene.sh(&script).prints("0\n1777\ndata/3: OK");
    }

    #[test]
    #[ignore = "long: runs in make test-full"]
    fn containers_start_from_a_template_in_the_users_own_cache() {
        let boot_id = "cat /proc/sys/kernel/random/boot_id";
        let scene = Scene::after(&format!(
            "podman run --rm busybox {boot_id} >first; podman run -d --name $N busybox"
        ));
        let origin = "podman unshare $PVISOR_BIN inspect --json $(podman inspect -f '{{.Id}}' $N) | jq -r .origin";
        scene.sh(origin).prints(if on_kvm() { "template" } else { "boot" });
        assert_ne!(scene.sh(&format!("podman exec $N {boot_id}")).ok(), scene.sh("cat first").ok());
        let own = scene.sh("find ~ -path ~/'.cache/pvisor/templates/*/memory' -user $UID");
        assert_eq!(own.stdout.is_empty(), !on_kvm(), "{own:#?}");
    }
}
