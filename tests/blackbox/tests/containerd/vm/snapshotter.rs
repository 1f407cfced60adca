use pvisor_blackbox::{Registry, Scene};

const SNAPSHOTS: &str = "ctr snapshots --snapshotter pvisor";

/// One test, because it restarts the snapshotter and looks at all that this has.
#[test]
fn lazy_and_plain_images_run_survive_a_restart_and_leave_nothing() {
    let (registry, scene) = (Registry::default(), Scene::default());
    let run = |image: &str, name: &str| {
        let pull =
            format!("ctr-remote images rpull --plain-http --snapshotter pvisor {image} >/dev/null");
        let run = "ctr run -d --null-io --snapshotter pvisor --runtime $TEST_SHIM --cgroup $TEST_CGROUP_PARENT";
        scene.sh(&format!("{pull}; {run}/$N/{name} {image} $N-{name} sleep 9999")).ok();
        registry.proxy.traffic().1 >> 20
    };
    let check = |name: &str, file: u8| {
        let script = format!(
            "echo {name} >>data/own; grep /{file}$ data/sums | sha256sum -c; uniq data/own"
        );
        let out = scene.sh(&format!("ctr tasks exec --exec-id {file} $N-{name} sh -c '{script}'"));
        out.prints(&format!("data/{file}: OK\n{name}"));
    };
    let (lazy, plain) =
        (registry.publish_data("estargz", "lazy"), registry.publish_data("gzip", "plain"));
    assert!(run(&lazy, "a") <= 1 && run(&plain, "b") >= 16);
    check("a", 1);
    // An image's annotations become labels, and these name the other image.
    let pose = format!(
        r#"kind=application/vnd.oci.image.manifest.v1+json; api=http://{}/v2/poser/manifests/1
        curl -fsS --noproxy '*' -H "Accept: $kind" $api |
            jq '.layers[].annotations = {{"containerd.io/snapshot/cri.image-ref": "{lazy}"}}' |
            curl -fsS --noproxy '*' -X PUT -H "Content-Type: $kind" --data-binary @- $api
        ctr-remote images rpull --plain-http --snapshotter pvisor {poser} >/dev/null; ctr images rm --sync {poser}"#,
        registry.direct,
        poser = registry.publish_data("gzip", "poser"),
    );
    scene.sh(&pose).ok();
    assert!(registry.proxy.traffic().1 >> 20 >= 16, "it has been given the other's layers");

    scene.sh("restart-daemon pvisor").ok();
    check("a", 2);
    check("b", 2);
    scene.eventually(
        &format!("{SNAPSHOTS} usage -b $N-a | awk 'NR == 2 {{ print ($2 > 0) }}'"),
        "1",
    );
    assert_eq!(run(&lazy, "c"), 1, "only the file that was read since");
    check("c", 3);
    // The snapshotter's images have no name in the cache, and are spared all the same.
    scene.sh("$PVISOR_BIN image gc --all --json | jq .freed").prints("0");

    let remove = "for id in a b c; do ctr tasks rm -f $N-$id; ctr containers rm $N-$id; done";
    scene.sh(&format!("{remove}; ctr images rm --sync {lazy} {plain}")).ok();
    let left = "ls -A $TMPDIR/../containerd/*.pvisor/snapshots; grep fuse.pvisor /proc/mounts";
    scene.eventually(
        &format!("{{ {left}; }} 2>&1 || :; $PVISOR_BIN image gc --json | jq .used"),
        "0",
    );
}
