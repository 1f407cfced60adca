//! Podman takes a checkpoint only if CRIU is installed, though it is not used.

use std::time::Duration;

use pvisor_blackbox::{Scene, eventually};

/// Defines `address NAME` and `get NAME PATH`, which asks the container's web server from outside.
const CLIENT: &str = r#"
address() { podman inspect -f '{{.NetworkSettings.IPAddress}}' "$1"; }
get() { timeout 200 busybox wget -Y off -qO- "$(address "$1")$2"; }
"#;

fn client(script: &str) -> String {
    format!("{CLIENT}{script}")
}

/// A web server whose page `/id` is random and only in the guest's memory. Returns that too.
fn web_server(options: &str) -> (Scene, String) {
    let server = "mkdir /dev/www; cat /proc/sys/kernel/random/uuid >/dev/www/id; echo started; exec httpd -f -h /dev/www";
    let scene =
        Scene::after(&format!("podman run -d --name $N {options} busybox sh -c '{server}'"));
    scene.eventually(&client("get $N /id | tee id | wc -c"), "37");
    let id = scene.sh("cat id").ok().to_owned();
    (scene, id)
}

#[test]
#[ignore = "long: runs in make test-full"]
fn a_restored_container_has_its_memory_its_published_port_and_its_log() {
    let (scene, id) = web_server("-p 127.0.0.1:18086:80");
    if scene.checkpoint("podman container checkpoint $N") {
        scene
            .sh("podman inspect -f '{{.State.Running}} {{.State.Checkpointed}}' $N")
            .prints("false true");
        scene.sh("podman container restore $N").ok();
    }
    scene.sh("timeout 60 busybox wget -Y off -qO- 127.0.0.1:18086/id").prints(&id);
    scene.sh("podman exec $N sh -c 'cat /dev/www/id; echo again >/proc/1/fd/1'").prints(&id);
    scene.eventually("podman logs $N", "started\nagain");
    scene.sh("podman kill $N >/dev/null; podman wait $N").prints("137");
}

#[test]
#[ignore = "long: runs in make test-full"]
fn an_imported_checkpoint_runs_beside_the_original_with_a_new_address() {
    let (scene, id) = web_server("");
    scene.sh("podman exec $N sh -c 'echo changed >/made'").ok();
    if !scene.checkpoint("podman container checkpoint --leave-running --export saved.tar $N") {
        return scene.sh(&client("get $N /id")).prints(&id);
    }
    scene.sh("podman container restore --import saved.tar --name $N-b --ignore-static-ip --ignore-static-mac").ok();
    let [old, new] = ["$N", "$N-b"].map(|name| scene.sh(&client(&format!("address {name}"))));
    assert_ne!(old.ok(), new.ok());
    scene.sh(&client("get $N /id; get $N-b /id")).prints(&format!("{id}\n{id}"));
    let look = format!(
        "cat /made; ip -4 -o address show eth0 | grep -o \"inet [0-9.]*\"; wget -qO- {}/id",
        old.ok()
    );
    scene
        .sh(&format!("podman exec $N-b sh -c '{look}'"))
        .prints(&format!("changed\ninet {}\n{id}", new.ok()));
}

#[test]
#[ignore = "long: runs in make test-full"]
fn a_python_server_with_a_database_and_a_running_build_survives_three_rounds() {
    let scene = Scene::default();
    std::fs::write(scene.dir().join("server.py"), include_str!("server.py")).unwrap();
    // The host's /usr has the compiler.
    scene.sh("podman run -d --name $N -v /usr:/usr:ro -v $PWD:/w debian python3 /w/server.py").ok();
    let get = |path: &str| scene.sh(&client(&format!("get $N {path}")));
    let query = |sql: &str| {
        let connect = "import sqlite3, sys; db = sqlite3.connect('visits.db', timeout=0)";
        scene.sh(&format!(
            "/usr/bin/python3 -c \"{connect}; print(*db.execute(sys.argv[1]))\" '{sql}'"
        ))
    };
    eventually(Some(0), || get("/builds").code);
    let first = get("/visit");
    let hash = first.ok().strip_suffix(" 1 1").unwrap();

    for visits in 2..=4 {
        if !scene.checkpoint("podman container checkpoint $N") {
            return get("/visit").prints(&format!("{hash} 2 2"));
        }
        std::thread::sleep(Duration::from_secs(10));
        scene.sh("podman container restore $N").ok();
        get("/visit").prints(&format!("{hash} {visits} {visits}"));
        query("BEGIN IMMEDIATE").fails(1, &["database is locked"]);
        // The build that was interrupted comes to its end.
        let builds = get("/builds").ok().to_owned();
        eventually(true, || get("/builds").ok() != builds);
    }
    get("/finish").prints("{(0, '10')}");
    query("SELECT * FROM visits").prints("(0,) (1,) (2,) (3,)");
    query("PRAGMA integrity_check").prints("('ok',)");
}
