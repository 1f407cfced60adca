use pvisor_blackbox::Bundle;

use super::Family;

#[test]
fn an_annotation_starts_a_container_from_a_registered_checkpoint_of_its_image() {
    let Some(warm) = Family::start() else { return };
    warm.ask("first", "word=warm; echo built >/built; rm /etc/group");
    warm.checkpoint("first", "saved");
    warm.delete_all();

    let registry = format!("[checkpoints]\nwarm = {:?}", warm.bundle.path("saved"));
    let asking_for = |name| {
        let bundle = Bundle::running("echo fresh").with("/hostname", "rollout-7");
        Family::new(bundle.with("/annotations/pvisor.checkpoint", name), &registry)
    };
    let rollout = asking_for("warm");
    rollout.run("first");
    let look = "echo $word $(hostname); cat /built; ls /etc/group";
    assert_eq!(
        rollout.ask("first", look),
        "warm rollout-7\nbuilt\nls: /etc/group: No such file or directory"
    );
    // As when an engine restarts it.
    rollout.ask("first", "word=later; echo x >>/etc/passwd");
    rollout.sh("rt delete --force first; rm io/*").ok();
    rollout.run("first");
    assert_eq!(rollout.ask("first", "echo $word; grep -c ^x /etc/passwd"), "warm\n0");
    rollout.delete_all();

    let other = asking_for("warm");
    other
        .sh("echo x >>rootfs/etc/passwd; rt run a")
        .fails(1, &["another image", "/etc/passwd differs"]);
    other.sh("sed -i 's/^vcpus.*/vcpus = 1/' settings.toml; rt run a").fails(1, &["VM of 2 vCPUs"]);
    other.sh("ls rootfs/built").fails(2, &["No such file"]);
    other.delete_all();
    asking_for("/tmp/mine").sh("rt run a").fails(1, &["no checkpoint \"/tmp/mine\" is registered"]);
}
