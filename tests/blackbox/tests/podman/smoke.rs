//! The main job, which also runs on kvm in every `make test`.

use pvisor_blackbox::Scene;

#[test]
fn busybox_runs_on_a_volume_with_its_streams_and_exit_code() {
    let scene = Scene::default();
    let out = scene.sh("echo typed | podman run --rm -i -v $PWD:/w -w /w busybox sh -c 'tee copy; echo said >&2; exit 3'");
    out.exits(3, "typed");
    assert_eq!(out.stderr, "said\n");
    scene.sh("cat copy").prints("typed");
}

#[test]
fn a_missing_command_is_127_and_one_that_cannot_run_126() {
    let scene = Scene::default();
    scene.sh("podman run --rm busybox absent").exits(127, "");
    scene.sh("podman run --rm busybox /etc").exits(126, "");
}
