use pvisor_blackbox::{Bundle, eventually};
use serde_json::json;

#[test]
fn a_container_goes_from_created_to_running_to_stopped_to_gone() {
    let bundle = Bundle::running("trap 'exit 0' USR1; echo up; sleep 9999 & wait")
        .with("/annotations/key", "value");
    bundle.sh("rt create --pid-file pid $ID >out 2>&1").ok();
    let state = bundle.state();
    assert_eq!(
        (&state["status"], &state["annotations"]),
        (&json!("created"), &json!({"key": "value"}))
    );
    assert_eq!(state["pid"].to_string(), bundle.read("pid"));
    assert_eq!(state["bundle"], bundle.path("").to_str().unwrap().trim_end_matches('/'));
    assert_eq!(bundle.read("out"), "");
    bundle.call(&["create", "ID"]).fails(1, &["already exists"]);

    bundle.call(&["start", "ID"]).ok();
    eventually("up\n", || bundle.read("out"));
    assert_eq!(bundle.call(&["list", "--format", "json"]).json()[0]["status"], "running");
    bundle.call(&["list", "--quiet"]).prints(&bundle.id);
    bundle.call(&["start", "ID"]).fails(1, &["cannot start", "running"]);
    bundle.call(&["delete", "ID"]).fails(1, &["not stopped"]);

    bundle.call(&["kill", "ID", "SIGUSR1"]).ok();
    bundle.await_status("stopped");
    assert_eq!(bundle.state()["pid"], 0);
    bundle.call(&["kill", "ID", "9"]).fails(1, &["container not running"]);
    bundle.call(&["kill", "--all", "ID", "9"]).ok();
    bundle.call(&["delete", "ID"]).ok();
    bundle.assert_nothing_left_behind();
}

#[test]
fn pause_stops_the_workload_and_a_paused_container_can_be_deleted() {
    let bundle = Bundle::running("while :; do echo x; usleep 20000; done").started();
    bundle.call(&["pause", "ID"]).ok();
    assert_eq!(bundle.state()["status"], "paused");
    bundle.exec("true").fails(255, &["paused"]);
    // What was in flight settles, and then nothing more comes.
    eventually(true, || {
        let before = bundle.read("out").len();
        std::thread::sleep(std::time::Duration::from_millis(700));
        bundle.read("out").len() == before
    });
    let paused_at = bundle.read("out").len();
    bundle.call(&["resume", "ID"]).ok();
    eventually(true, || bundle.read("out").len() > paused_at);

    bundle.call(&["pause", "ID"]).ok();
    bundle.call(&["delete", "--force", "ID"]).ok();
    bundle.assert_nothing_left_behind();
}

#[test]
fn every_signal_that_can_be_caught_reaches_the_workload() {
    // The shell cannot trap KILL or STOP, and CHLD would also come from its own children.
    let numbers: Vec<_> = (1..=31)
        .chain([34, 40, 64])
        .filter(|n| ![9, 17, 19].contains(n))
        .map(|n| n.to_string())
        .collect();
    let traps: String = numbers.iter().map(|n| format!("trap 'echo {n}' {n}; ")).collect();
    let bundle =
        Bundle::running(&format!("{traps} sleep 9999 & echo ready; while :; do wait; done"))
            .started();
    eventually("ready\n", || bundle.read("out"));
    let pid = bundle.state()["pid"].clone();
    for (index, number) in numbers.iter().enumerate() {
        // Engines use both ways.
        let send = if index % 2 == 0 {
            format!("rt kill $ID {number}")
        } else {
            format!("kill -{number} {pid}")
        };
        bundle.sh(&send).ok();
        eventually(Some(number.clone()), || bundle.read("out").lines().last().map(str::to_owned));
    }
}

#[test]
fn kill_all_reaches_every_process_and_ps_lists_them() {
    let bundle =
        Bundle::running("sleep 7001 & sleep 7002 & wait; echo both ended; exec sleep 7003")
            .started();
    let sleeps = || {
        bundle.sh("rt ps $ID -o pid,args | grep -oE '[0-9] sleep 700.' | cut -c3- | sort").stdout
    };
    eventually("sleep 7001\nsleep 7002\n", sleeps);
    assert_eq!(bundle.call(&["ps", "--format", "json", "ID"]).json().as_array().unwrap().len(), 3);
    bundle.call(&["kill", "--all", "ID", "TERM"]).ok();
    eventually("both ended\n", || bundle.read("out"));
    eventually("sleep 7003\n", sleeps);
}

#[test]
fn a_foreground_run_forwards_signals_and_keeps_the_container_if_asked() {
    let bundle = Bundle::running("trap 'exit 9' TERM; echo ready; sleep 9999 & wait");
    let script = "\"$PVISOR_BIN\" --root state run --keep $ID >out & until grep -qs ready out; do sleep 0.1; done; kill $!; wait $!";
    bundle.sh(script).exits(9, "");
    assert_eq!(bundle.state()["status"], "stopped");
}

#[test]
fn errors_reach_the_json_log_that_engines_read() {
    let bundle = Bundle::idle();
    bundle
        .call(&["--log", "log", "--log-format=json", "state", "absent"])
        .fails(1, &["does not exist"]);
    let line: serde_json::Value = bundle.read("log").parse().unwrap();
    assert_eq!(line["level"], "error");
    assert!(line["msg"].as_str().unwrap().contains("does not exist"), "{line}");
}

#[test]
fn version_and_features_are_in_the_form_that_engines_parse() {
    let bundle = Bundle::idle();
    assert_eq!(bundle.call(&["--version"]).ok().split(' ').nth(1), Some("version"));
    let features = bundle.call(&["features"]).json();
    assert_eq!(features["ociVersionMin"], "1.0.0");
    assert!(features["mountOptions"].as_array().unwrap().contains(&json!("rro")));
}

#[test]
fn a_reader_that_has_gone_ends_a_command_in_silence() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let out = Bundle::idle().command(&["features"]).stdout(writer).output().unwrap();
    assert_eq!((out.status.success(), &*String::from_utf8_lossy(&out.stderr)), (false, ""));
}
