use pvisor_blackbox::{Bundle, eventually};
use serde_json::json;

#[test]
fn an_exec_takes_its_flags_and_returns_its_own_status() {
    let bundle = Bundle::idle().started();
    let flags = "--cwd /tmp -e A=b --user 5:6 --additional-gids 7 --cap CAP_SYS_TIME";
    let script = format!(
        "rt exec {flags} $ID sh -c 'echo $PWD $A $(id -u) $(id -G); grep CapBnd /proc/self/status; exit 42'"
    );
    bundle.sh(&script).exits(42, "/tmp b 5 6 7\nCapBnd:\t0000000022000420");
    bundle.exec("kill -TERM $$").exits(143, "");
    bundle.call(&["exec", "ID", "absent"]).fails(255, &["executable file not found in $PATH"]);
    bundle.sh("seq 3 | rt exec $ID wc -l").prints("3");

    let process = json!({"args": ["cat", "/proc/1/comm"], "cwd": "/", "env": ["PATH=/bin"], "user": {"uid": 0, "gid": 0}});
    bundle.write("process.json", &process.to_string());
    bundle.call(&["exec", "--process", "process.json", "ID"]).prints("sleep");
}

#[test]
fn the_pid_of_a_detached_exec_is_its_life() {
    let bundle = Bundle::idle().started();
    let sleepers = || bundle.exec("pidof usleep | wc -w").stdout;
    for signal in ["TERM", "KILL"] {
        bundle.sh("rt exec --detach --pid-file pid $ID usleep 999000000 >/dev/null 2>&1").ok();
        eventually("1\n", sleepers);
        bundle.sh(&format!("kill -{signal} $(<pid)")).ok();
        eventually("0\n", sleepers);
    }
}

#[test]
fn a_background_job_outlives_the_exec_that_started_it() {
    let bundle = Bundle::idle().started();
    let job = "(until [ -e /go ]; do sleep 0.1; done; echo late; touch /survived) &";
    bundle.sh(&format!("rt exec --detach --pid-file pid $ID sh -c '{job}' >job.out 2>&1")).ok();
    let is_running = || bundle.sh("grep -s '^State:.[^Z]' /proc/$(<pid)/status").code == Some(0);
    eventually(false, is_running);
    bundle.exec("touch /go").ok();
    eventually(true, || bundle.path("rootfs/survived").exists());
}

#[test]
fn execs_run_side_by_side_and_end_with_their_container() {
    let bundle = Bundle::idle().started();
    bundle
        .sh("seq 8 | xargs -P8 -I{} bash -c 'rt exec $ID echo {}' | sort | xargs")
        .prints("1 2 3 4 5 6 7 8");
    let script = "rt exec $ID sh -c 'echo in; exec sleep 999' >in & until [ -s in ]; do sleep 0.1; done; rt kill $ID KILL; wait $!";
    bundle.sh(script).exits(137, "");
}
