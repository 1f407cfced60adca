use pvisor_blackbox::Bundle;
use serde_json::json;

#[track_caller]
fn create_fails(bundle: &Bundle, words: &[&str]) {
    bundle.call(&["create", "ID"]).fails(1, words);
    bundle.assert_nothing_left_behind();
}

#[test]
fn a_missing_config_is_named() {
    let bundle = Bundle::idle();
    std::fs::remove_file(bundle.path("config.json")).unwrap();
    create_fails(&bundle, &["config.json"]);
}

#[test]
fn a_missing_rootfs_or_volume_is_named() {
    create_fails(&Bundle::idle().with("/root/path", "absent-rootfs"), &["absent-rootfs"]);
    let mount = json!({"destination": "/v", "source": "/absent-volume", "options": ["bind"]});
    create_fails(
        &Bundle::idle().with("/mounts/-", mount),
        &["absent-volume", "no such file or directory"],
    );
}

#[test]
fn an_id_that_is_a_path_is_refused() {
    let bundle = Bundle::idle();
    for id in ["../escape", "a/b", "..", "two words"] {
        bundle.call(&["create", id]).fails(1, &["invalid"]);
    }
    bundle.assert_nothing_left_behind();
    assert!(!bundle.path("escape").exists());
}

#[test]
fn an_unknown_id_does_not_exist_for_any_verb() {
    let bundle = Bundle::idle();
    for verb in ["state", "start", "kill", "delete", "pause", "resume", "ps", "update", "events"] {
        bundle.call(&[verb, "absent"]).fails(1, &["does not exist"]);
    }
    bundle.call(&["exec", "absent", "true"]).fails(255, &["does not exist"]);
    bundle.call(&["delete", "--force", "absent"]).ok();
}

#[test]
fn a_bad_command_fails_in_create_with_the_words_that_engines_look_for() {
    for (command, words) in
        [("absent", "executable file not found in $PATH"), ("/etc/passwd", "permission denied")]
    {
        create_fails(&Bundle::idle().with("/process/args", json!([command])), &[command, words]);
    }
}

#[test]
fn a_detached_terminal_needs_a_console_socket() {
    create_fails(&Bundle::idle().with("/process/terminal", true), &["console socket"]);
}

#[test]
fn a_newer_version_with_unknown_fields_and_nulls_runs() {
    let bundle = Bundle::running("echo ran")
        .with("/ociVersion", "1.9.0")
        .with("/linux/fromTheFuture", json!({"a": [1]}))
        .with("/hooks", json!(null))
        .with("/process/capabilities/bounding/-", "CAP_FROM_THE_FUTURE");
    bundle.run().prints("ran");
}

#[test]
fn a_field_in_another_case_still_confines() {
    let bundle = Bundle::running("id -u; touch /tmp/f 2>&1")
        .with("/process/user", json!({"UID": 9, "GID": 9}))
        .with("/root", json!({"Path": "rootfs", "readOnly": true}));
    bundle.run().exits(1, "9\ntouch: /tmp/f: Read-only file system");
}

#[test]
fn a_bad_mount_option_or_sysctl_is_named() {
    let mount =
        json!({"destination": "/x", "type": "tmpfs", "source": "tmpfs", "options": ["size=bogus"]});
    create_fails(&Bundle::idle().with("/mounts/-", mount), &["/x", "size=bogus"]);
    create_fails(
        &Bundle::idle().with("/linux/sysctl", json!({"net.ipv4.absent": "1"})),
        &["net/ipv4/absent"],
    );
}
