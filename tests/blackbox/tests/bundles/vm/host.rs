use pvisor_blackbox::Bundle;

/// Gives the script an empty `/etc`, `/var/cache` and `/var/lib` of its own, and engines to find.
fn on_a_new_host(script: &str) -> String {
    let bundle = Bundle::idle();
    bundle.write("script", script);
    let prepare = "mkdir bin; touch bin/podman bin/dockerd; cp -a /etc/alternatives .; cp $PVISOR_KERNEL vmlinux; unset PVISOR_CONFIG; \
        PATH=$PWD/bin:$PATH unshare -m bash -euc 'for dir in /var/cache /var/lib /etc; do mount -t tmpfs none $dir; done; cp -a alternatives /etc; . ./script'";
    bundle.sh(prepare).ok().to_owned()
}

#[test]
fn setup_makes_a_host_ready_keeps_what_the_user_wrote_and_can_be_repeated() {
    let script = r#"
        mkdir /etc/pvisor /etc/docker
        printf '# mine\nvcpus = 1\n' >/etc/pvisor/config.toml
        echo '{"mtu": 1400}' >/etc/docker/daemon.json
        rt doctor --json | jq .ready
        rt setup --allow-emulation --kernel vmlinux >/dev/null
        rt doctor --json | jq -c '[.ready, (.checks[] | select(.name == "podman" or .name == "docker") | .verdict)]'
        cat /etc/pvisor/config.toml
        jq -c '[.mtu, .runtimes.pvisor.path == env.PVISOR_BIN]' /etc/docker/daemon.json
        before=$(find /etc /var/lib -type f -printf '%p %i %T@\n')
        rt setup --allow-emulation --kernel vmlinux >/dev/null
        [ "$before" = "$(find /etc /var/lib -type f -printf '%p %i %T@\n')" ] && echo unchanged"#;
    let wanted = "false\n[true,\"ok\",\"ok\"]\n# mine\nvcpus = 1\nallow_emulation = true\n[1400,true]\nunchanged";
    assert_eq!(on_a_new_host(script), wanted);
}

#[test]
fn setup_changes_nothing_when_an_engines_file_is_broken() {
    let script = r#"
        mkdir /etc/docker; echo '{oops' >/etc/docker/daemon.json
        rt setup --allow-emulation --kernel vmlinux 2>&1 | grep -o /etc/docker/daemon.json
        find /etc /var/lib -type f -not -path '/etc/alternatives/*'"#;
    assert_eq!(on_a_new_host(script), "/etc/docker/daemon.json\n/etc/docker/daemon.json");
}
