use pvisor_blackbox::Bundle;
use serde_json::json;

#[test]
fn the_process_is_who_and_where_the_config_says() {
    let script = "id -u; id -G; umask; pwd; echo \"$GREETING\" $HOME; hostname; ulimit -Sn; ulimit -Hn; \
        cat /proc/self/oom_score_adj /proc/sys/net/ipv4/ip_default_ttl; grep -E 'SigBlk|NoNewPrivs' /proc/self/status";
    let bundle = Bundle::running(script)
        .with(
            "/process/user",
            json!({"uid": 12, "gid": 34, "additionalGids": [56], "umask": 0o027}),
        )
        .with("/process/cwd", "/made/for/it")
        .with("/process/env/-", "GREETING=overridden")
        .with("/process/env/-", "GREETING=a  b=c")
        .with("/process/rlimits", json!([{"type": "RLIMIT_NOFILE", "soft": 100, "hard": 200}]))
        .with("/process/oomScoreAdj", 123)
        .with("/hostname", "box")
        .with("/linux/sysctl", json!({"net.ipv4.ip_default_ttl": "77"}));
    bundle.write("rootfs/etc/passwd", "me:x:12:34::/home/me:/bin/sh\n");
    let wanted = "12\n34 56\n0027\n/made/for/it\na  b=c /home/me\nbox\n100\n200\n123\n77\nSigBlk:\t0000000000000000\nNoNewPrivs:\t1";
    bundle.run().prints(wanted);
}

#[test]
fn capabilities_are_exactly_those_given() {
    let (one, two) = (json!(["CAP_KILL"]), json!(["CAP_KILL", "CAP_CHOWN"]));
    let sets = json!({"bounding": two, "effective": two, "permitted": two, "inheritable": one, "ambient": one});
    let bundle =
        Bundle::running("echo $(awk '/^Cap/ { print $1, substr($2, 15) }' /proc/self/status)")
            .with("/process/capabilities", sets)
            .with("/process/noNewPrivileges", false)
            .started();
    pvisor_blackbox::eventually("CapInh: 20 CapPrm: 21 CapEff: 21 CapBnd: 21 CapAmb: 20\n", || {
        bundle.read("out")
    });
}

#[test]
fn seccomp_binds_the_first_process_and_every_exec() {
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
        {"names": ["mkdir", "mkdirat", "from_the_future"], "action": "SCMP_ACT_ERRNO", "errnoRet": 100},
        {"names": ["kill"], "action": "SCMP_ACT_ERRNO", "args": [{"index": 1, "value": 10, "op": "SCMP_CMP_EQ"}]},
    ]});
    let bundle = Bundle::running("mkdir /a; exec sleep 9999")
        .with("/linux/seccomp", profile)
        .with("/process/noNewPrivileges", false)
        .started();
    pvisor_blackbox::eventually(true, || bundle.read("out").contains("Network is down"));
    bundle.exec("mkdir /b").fails(1, &["Network is down"]);
    bundle
        .exec("kill -0 1 && ! kill -USR1 1 && grep CapEff /proc/self/status")
        .prints("CapEff:\t0000000020000420");
}

#[test]
fn a_user_namespace_maps_processes_and_files_for_execs_too() {
    let map = json!([{"containerID": 0, "hostID": 100_000, "size": 99}, {"containerID": 99, "hostID": 7, "size": 1}]);
    let bundle = Bundle::idle()
        .with("/linux/namespaces/-", json!({"type": "user"}))
        .with("/linux/uidMappings", map.clone())
        .with("/linux/gidMappings", map)
        .with_volume(&["bind"]);
    bundle.sh("chmod 755 .; chown -R 100000:100000 rootfs; chmod 777 volume").ok();
    let bundle = bundle.started();
    let script = "touch /v/made; echo $(cat /proc/self/uid_map) $(stat -c %u /bin /v /v/made)";
    bundle
        .call(&["exec", "--user", "7:8", "ID", "sh", "-c", script])
        .prints("0 100000 99 99 7 1 0 65534 7");
    bundle.sh("stat -c %u:%g volume/made").prints("100007:100008");
}

#[test]
fn a_file_that_is_no_program_fails_at_start_and_is_not_given_to_a_shell() {
    let bundle = Bundle::idle().with("/process/args", json!(["/text"]));
    bundle.sh("echo 'echo ran' >rootfs/text; chmod +x rootfs/text").ok();
    bundle.run().fails(1, &["exec /text: exec format error"]);
}
