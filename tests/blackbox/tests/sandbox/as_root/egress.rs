//! The egress policy, against servers at addresses that this machine's own network namespace is given.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Background, Project};

with_each_isolation!(nothing_leaves_unless_allowed_and_the_policy_changes_live);

const RULES: &str = "one.test:7 *.wild.test 192.0.2.16/30 [2001:db8::/64]:7 rebound.test";

/// Each probe of `peer.py`, and how it must go.
const PROBES: [(&str, &str); 25] = [
    ("tcp,192.0.2.10,7", "refused"),
    ("bulk,one.test,7", "ok"),
    ("udp,one.test,7", "ok"),
    ("tcp,one.test,8", "refused"),
    ("udp,one.test,8", "refused"),
    ("tcp,x.wild.test,7", "ok"),
    ("tcp,x.wild.test,9", "refused"),
    ("tcp,wild.test,7", "unknown"),
    ("tcp,two.test,7", "unknown"),
    ("tcp,192.0.2.17,7", "ok"),
    ("bulk,2001:db8::10,7", "ok"),
    ("udp,2001:db8::10,7", "ok"),
    ("tcp,2001:db8:1::10,7", "refused"),
    ("udp,2001:db8:1::10,7", "refused"),
    ("tcp,rebound.test,7", "refused"),
    ("tcp,169.254.7.7,7", "refused"),
    ("dig,one.test,192.0.2.99", "192.0.2.10"),
    ("dig,secret.test,192.0.2.17", "unknown"),
    ("hold,one.test,7", "ok"),
    ("wait", "changed"),
    ("held", "cut"),
    ("tcp,192.0.2.10,7", "refused"),
    ("tcp,two.test,7", "ok"),
    ("tcp,169.254.7.7,7", "ok"),
    ("tcp,x.wild.test,7", "ok"),
];

/// Only one at a time can have the addresses.
struct World {
    _servers: [Background; 2],
    project: Project,
    _turn: MutexGuard<'static, ()>,
}

impl World {
    fn new(isolation: &'static str) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let all = "192.0.2.{10,11,12,17} 169.254.7.7 2001:db8::10 2001:db8:1::10";
        let script = format!(
            "cp $HERE/peer.py .; for address in {all}; do ip address replace $address dev lo; done"
        );
        let project = Project::new(isolation, &script);
        let names = "one.test=192.0.2.10 x.wild.test=192.0.2.11 two.test=192.0.2.12 rebound.test=169.254.7.7";
        let _servers = [
            project.spawn(&format!(
                "exec python3 peer.py serve-at $(printf '%s 7 ' {all}) 192.0.2.10 8 >>../up"
            )),
            project.spawn(&format!("exec python3 peer.py names ../asked {names} >>../up")),
        ];
        project.eventually("wc -l <../up", "2");
        Self { _servers, project, _turn }
    }

    /// `start` runs the words that follow it, as the sandbox or container `$S`.
    fn probe(&self, start: &str) {
        let (probes, wanted): (Vec<_>, Vec<_>) = PROBES.into_iter().unzip();
        let before = probes.iter().position(|probe| *probe == "wait").unwrap();
        let script = format!(
            "set -f; : >../out
            {{ await '(($(wc -l <../out) >= {before})) || [ -e ../ended ]'; pvisor deny $S one.test; pvisor allow $S two.test 169.254.7.7:7; echo changed; }} |
                {{ {start} python3 -u peer.py {} >../out || touch ../ended; }}; cat ../out",
            probes.join(" ")
        );
        let out = self.project.sh(&script);
        out.prints(&wanted.join("\n"));
        assert!(out.stderr.contains("refused one.test:8; to allow it: pvisor allow"), "{out:#?}");
        self.project.sh("sort -u ../asked").prints("one.test\nrebound.test\ntwo.test\nx.wild.test");
    }
}

fn nothing_leaves_unless_allowed_and_the_policy_changes_live(isolation: &'static str) {
    let world = World::new(isolation);
    world.probe(&format!(
        "pvisor sandbox --isolation $I --name $S --allow {}",
        RULES.replace(' ', " --allow ")
    ));
    let told = r#"jq -c '[.later[0], (.connections[] | select(.to == "192.0.2.17:7") | [.protocol, .allowed, .count])]' ../stages/records/*"#;
    world.project.sh(told).prints(r#"[{"allows":false,"rule":"one.test"},["tcp",true,1]]"#);
}

#[test]
fn an_annotation_puts_the_same_policy_on_a_container() {
    let world = World::new("vm");
    // The namespace has no interface, so a guest on the host's network would have no routes.
    let script = format!(
        r#"ip link add out type veth peer name out-peer; ip link set out up; ip link set out-peer up
        ip address add 198.51.100.1/24 dev out; ip address add 2001:db8:2::1/64 dev out nodad
        ip route add default dev out; ip -6 route add default dev out
        mkdir -p ../bundle/rootfs; cd ../bundle; ln -s usr/{{bin,lib,lib64}} rootfs; pvisor spec
        # As Docker does, a hook names the resolver.
        touch $T/resolv.conf; jq --arg project $T/project --arg resolv $T/resolv.conf '
            .hooks.prestart = [{{path: "/bin/cp", args: ["cp", "/etc/resolv.conf", $resolv]}}]
            | .process.terminal = false | .process.cwd = "/project" | .annotations."pvisor.allow" = "{}"
            | .linux.namespaces -= [{{type: "network"}}] | .mounts += [["/usr", "/usr"], [$resolv, "/etc/resolv.conf"], [$project, "/project"]
            | {{source: .[0], destination: .[1], options: ["rbind"]}}]' config.json >../base.json
        cat >../bin/start <<'END'
#!/bin/sh -e
jq '.process.args = $ARGS.positional' $T/base.json --args -- "$@" >$T/bundle/config.json
pvisor --log $T/log run --bundle $T/bundle $S; cat $T/log >&2
END
        chmod +x ../bin/start"#,
        RULES.replace(' ', ",")
    );
    world.project.sh(&script).ok();
    world.probe("start");
    world.project.sh("ip link delete out").ok();
}

#[test]
fn under_podman_a_policy_closes_the_bridge_and_keeps_published_ports() {
    let world = World::new("vm");
    let script = "PATH=$USERS_PATH:$PATH; HOME=/root; probe() { podman exec $N sh -c \"echo hello | nc -w 20 $1 7 || echo refused\" 2>/dev/null; }
        id=$(podman run -d --name $N --annotation pvisor.allow=192.0.2.10:7 -p 18080:80 busybox nc -ll -p 80 -e cat)
        probe 192.0.2.10; probe 192.0.2.11; pvisor allow $id 192.0.2.11; probe 192.0.2.11
        python3 peer.py tcp,127.0.0.1,18080; podman exec $N sh -c 'echo >>/etc/hosts || echo sealed' 2>/dev/null
        pvisor inspect --json $id | jq -r '.counters.connections[] | select(.allowed | not) | .to'
        podman run --rm --annotation pvisor.allow='*' --network container:$N busybox true 2>&1 | grep -c 'whole VM' || :";
    world.project.sh(script).prints("hello\nrefused\nhello\nok\nsealed\n192.0.2.11:7\n1");
}
