use pvisor_blackbox::proxy::Message;

use crate::Machine;

#[test]
fn hostile_layers_are_refused_and_leave_nothing() {
    let mut machine = Machine::empty();
    for (name, words) in [
        ("parent", r#""a/../../escaped" leads out of the image"#),
        ("symlink", "leads through a link"),
        ("hardlink", "leads out of the image"),
        ("absurd", "over 256 GiB"),
        ("header", "headers are over 1 MiB"),
        ("terminal", r"\u{1b}[2J"),
        ("noise", "not a tar"),
    ] {
        machine.image = machine.registry.publish("gzip", name, &machine.layers(name));
        for verb in ["mount", "pull", "index --push"] {
            machine.sh(&format!("pvisor image {verb} $I")).fails(1, &["is refused", words]);
        }
    }
    machine.sh("pvisor image ls --json; pvisor image gc --json | jq .used").prints("[]\n0");
}

#[test]
fn a_table_that_is_not_the_manifests_is_refused() {
    for (format, key) in [
        ("estargz", "toc.digest"),
        ("zstd:chunked", "manifest-checksum"),
        ("indexed", "table-digest"),
    ] {
        let machine = Machine::with(format);
        machine.registry.proxy.set(move |request, ask| {
            let answer = ask(&request);
            let Ok(mut manifest) = serde_json::from_slice::<serde_json::Value>(&answer.body) else {
                return Some(answer);
            };
            let Some(annotations) = manifest["layers"][0]["annotations"].as_object_mut() else {
                return Some(answer);
            };
            let digest = annotations.iter_mut().find(|(name, _)| name.ends_with(key)).unwrap().1;
            *digest = format!("sha256:{:064}", 0).into();
            Some(Message::answer(200, &manifest.to_string()))
        });
        machine.sh("pvisor image mount $I").fails(1, &["of layer", "does not match its digest"]);
    }
}

#[test]
fn a_manifest_that_is_not_the_one_named_is_refused() {
    let machine = Machine::with("tar");
    machine.sh("pvisor image mount ${I%:1}:2").fails(1, &["team/app has no manifest 2"]);
    machine.registry.proxy.set(|request, ask| {
        Some(ask(&Message { line: "GET /v2/team/app/manifests/1 HTTP/1.1".into(), ..request }))
    });
    machine
        .sh("pvisor image mount $I@sha256:$(printf %064d 0)")
        .fails(1, &["does not match its digest"]);
    machine.registry.proxy.set(|_, _| Some(Message::answer(200, &" ".repeat(5 << 20))));
    machine.sh("pvisor image mount $I").fails(1, &["over 4 MiB"]);
}

#[test]
fn many_small_layers_with_large_tables_are_refused() {
    let machine = Machine::with("tar");
    let table = r#"{ printf '{"version": 1, "entries": ['; yes "{\"type\": \"dir\", \"name\": \"$(printf './%.0s' $(seq 1000))\"}," | sed 20000q || :
        echo '{"type": "dir"}]}'; } | zstd -qo table; sha256sum <table | cut -c-64"#;
    let digest = format!("sha256:{}", machine.sh(table).ok());
    let blob = std::fs::read(machine.scene.dir().join("table")).unwrap();
    let layer = |number| {
        let annotations = serde_json::json!({
            "io.containers.zstd-chunked.manifest-checksum": digest,
            "io.containers.zstd-chunked.manifest-position": format!("0:{}:0:1", blob.len()),
        });
        let kind = "application/vnd.oci.image.layer.v1.tar+zstd";
        serde_json::json!({"mediaType": kind, "digest": digest, "size": blob.len() + number, "annotations": annotations})
    };
    let manifest =
        serde_json::json!({"config": layer(0), "layers": Vec::from_iter((0..200).map(layer))})
            .to_string();
    machine.registry.proxy.set(move |request, _| {
        let table = Message { body: blob.clone(), ..Message::answer(200, &" ".repeat(blob.len())) };
        Some(if request.path().contains("/blobs/") {
            table
        } else {
            Message::answer(200, &manifest)
        })
    });
    machine.sh("pvisor image pull $I").fails(1, &["indexes of its layers take over 512 MiB"]);
    assert!(machine.registry.proxy.traffic().0.len() < 30);
}
