use pvisor_blackbox::Bundle;
use serde_json::{Value, json};

fn hook(script: &str) -> Value {
    json!([{"path": "/bin/sh", "args": ["sh", "-c", script]}])
}

#[test]
fn hooks_of_every_stage_run_in_order_with_the_state() {
    let mut bundle = Bundle::running("echo process >>/v/stages").with_volume(&["bind"]);
    let volume = bundle.path("volume").display().to_string();
    for stage in ["prestart", "createRuntime", "createContainer", "poststart", "poststop"] {
        let script = format!("cat >{volume}/{stage}; echo {stage} >>{volume}/stages");
        bundle = bundle.with(&format!("/hooks/{stage}"), hook(&script));
    }
    let bundle = bundle.with("/hooks/startContainer", hook("echo startContainer >>/v/stages"));
    bundle.call(&["run", "--pid-file", "pid", "ID"]).ok();

    // When poststart runs differs between runc's releases.
    let stages = bundle.read("volume/stages").replace("poststart\n", "");
    assert_eq!(
        stages,
        "prestart\ncreateRuntime\ncreateContainer\nstartContainer\nprocess\npoststop\n"
    );
    let state = |stage: &str| bundle.read(&format!("volume/{stage}")).parse::<Value>().unwrap();
    for stage in ["prestart", "poststart"] {
        assert_eq!(
            (&state(stage)["id"], state(stage)["pid"].to_string()),
            (&json!(bundle.id), bundle.read("pid"))
        );
    }
    assert_eq!(state("poststop")["status"], "stopped");
}

#[test]
fn a_hook_that_fails_or_overruns_fails_the_create() {
    let slow = json!([{"path": "/bin/sleep", "args": ["sleep", "100"], "timeout": 1}]);
    for (hooks, words) in [(hook("echo the reason >&2; exit 3"), "the reason"), (slow, "timeout")] {
        let bundle = Bundle::idle().with("/hooks/createRuntime", hooks);
        bundle.call(&["create", "ID"]).fails(1, &["error running hook", words]);
        bundle.assert_nothing_left_behind();
    }
}
