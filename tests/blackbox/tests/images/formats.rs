use serde_json::json;

use crate::{MIB, Machine};

fn equals_what_podman_unpacks(format: &str) {
    let mut machine = Machine::empty();
    let layers = machine.layers("everything");
    machine.image = machine.registry.publish(&format.replace("indexed", "gzip"), "all", &layers);
    machine.finish_publishing(format);
    machine.mount();
    assert_eq!(machine.listed("formats"), json!([format]));
    let compared = machine.sh(
        r#"podman() { command podman --root $PWD/root --runroot /run/$N --storage-opt overlay.skip_mount_home=true "$@"; }
        (cd $M; python3 $HERE/describe.py) >ours
        podman pull -q --tls-verify=false $I >/dev/null
        P=$(podman image mount $I)
        (cd $P; python3 $HERE/describe.py) >theirs
        podman image umount $I >/dev/null
        diff ours theirs | cut -c-400; grep -c many/ ours"#,
    );
    compared.prints("699");
}

fn runs_with_a_fraction_of_its_bytes(format: &str) {
    let machine = Machine::with(format);
    machine.mount();
    let script = "grep /3$ data/sums | sha256sum -c; echo new >data/4; cat data/4";
    machine
        .sh(&format!("podman run --rm --rootfs $M:O sh -c '{script}'"))
        .prints("data/3: OK\nnew");
    let (requests, bytes) = machine.registry.proxy.traffic();
    // Busybox and the file are 1 MiB each, of 17. An indexed layer comes in larger pieces.
    assert!((MIB..5 * MIB).contains(&bytes) && requests.len() < 40, "{bytes} in {requests:#?}");
    machine.sh("check 4").ok();
}

macro_rules! for_formats {
    ($test:ident: $($name:ident = $format:literal),*) => {
        mod $test {
            $(#[test]
            fn $name() {
                super::$test($format);
            })*
        }
    };
}

for_formats!(equals_what_podman_unpacks: estargz = "estargz", zstd_chunked = "zstd:chunked", indexed = "indexed", gzip = "gzip", zstd = "zstd", tar = "tar");
for_formats!(runs_with_a_fraction_of_its_bytes: estargz = "estargz", zstd_chunked = "zstd:chunked", indexed = "indexed");

#[test]
fn an_index_leaves_the_image_as_it_was_and_counts_for_a_digest_only_if_trusted() {
    let mut machine = Machine::with("gzip");
    let digest = machine.sh("pvisor image pull $I").ok().to_owned();
    machine.finish_publishing("indexed");
    machine.sh("pvisor image pull $I").prints(&digest);

    machine.image = format!("{}@{digest}", machine.image);
    machine.sh("pvisor image gc --all").ok();
    machine.mount();
    assert_eq!(machine.listed("formats"), json!(["gzip"]));
    machine.configure("trust_indexes = true");
    machine.sh("pvisor image umount $I; pvisor image mount --refresh $I").ok();
    assert_eq!(machine.listed("formats"), json!(["indexed"]));
}

#[test]
fn layers_without_an_index_are_downloaded_together() {
    let machine = Machine::with("gzip");
    // Neither layer is answered until both have been asked for.
    let both = std::sync::Barrier::new(2);
    machine.registry.proxy.set(move |request, ask| {
        if request.path().contains("/blobs/") {
            both.wait();
        }
        Some(ask(&request))
    });
    machine.mount();
    machine.sh("check 0 15").ok();
    let blobs =
        machine.registry.proxy.traffic().0.into_iter().filter(|line| line.contains("/blobs/"));
    assert_eq!(blobs.count(), 2);
}

#[test]
fn the_manifest_for_this_platform_is_chosen() {
    let mut machine = Machine::with("tar");
    let other = machine.registry.publish("tar", "team/app", &machine.layers("parent"));
    let list = |tag: &str, script: &str| {
        format!(
            r#"api=http://${{I%%/*}}/v2/team/app/manifests; type=application/vnd.oci.image
            curl -fsS --noproxy '*' -H "Accept: $type.manifest.v1+json" $api/1 >manifest; {script}
            jq -s '{{schemaVersion: 2, manifests: .}}' entries |
                curl -fsS --noproxy '*' -X PUT -H "Content-Type: $type.index.v1+json" --data-binary @- $api/{tag}"#
        )
    };
    let add = |architecture: &str| {
        format!(
            r#"jq -n --arg d $(sha256sum <manifest | cut -c-64) --argjson s $(wc -c <manifest) --arg t $type.manifest.v1+json \
            '{{mediaType: $t, digest: ("sha256:" + $d), size: $s, platform: {{os: "linux", architecture: "{architecture}"}}}}' >>entries"#
        )
    };
    machine.sh(&list("arm", &add("arm64"))).ok();
    machine.sh("pvisor image mount ${I%:1}:arm").fails(1, &["linux/arm64", "not for linux/amd64"]);
    machine.registry.publish_data("tar", "team/app");
    machine.sh(&list("both", &add("amd64"))).ok();
    machine.image = other.replace("app:1", "app:both");
    machine.mount();
    machine.sh("check 1").ok();
}
