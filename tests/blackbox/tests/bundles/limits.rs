use pvisor_blackbox::{Bundle, eventually};
use serde_json::json;

const MIB: u64 = 1 << 20;

#[test]
fn the_memory_limit_kills_and_can_be_raised_far_beyond_the_first() {
    let bundle = Bundle::idle()
        .with("/linux/resources/memory", json!({"limit": 32 * MIB, "swap": 32 * MIB}))
        .started();
    bundle.sh("rt events --interval 200ms $ID >events 2>&1 &").ok();
    eventually(true, || bundle.read("events").contains("stats"));
    let hog = "dd if=/dev/zero of=/dev/null bs=200M count=1 2>/dev/null";
    bundle.call(&["exec", "ID", "sh", "-c", &format!("exec {hog}")]).exits(137, "");
    eventually(true, || {
        bundle.read("events").contains(&json!({"type": "oom", "id": bundle.id}).to_string())
    });

    bundle.call(&["update", "--memory", "400m", "--memory-swap", "400m", "ID"]).ok();
    bundle.exec(&format!("{hog} && echo fits")).prints("fits");
    let stats = bundle.call(&["events", "--stats", "ID"]).json();
    assert_eq!(stats["data"]["memory"]["usage"]["limit"], 400 * MIB);
}

#[test]
fn the_pids_limit_is_exact_and_an_update_keeps_what_it_does_not_name() {
    let bundle = Bundle::idle()
        .with("/linux/resources/pids/limit", 50)
        .with("/linux/resources/memory/limit", 64 * MIB)
        .started();
    bundle.sh(r#"echo '{"pids": {"limit": 20}, "memory": {"limit": 0}}' | rt update --resources - $ID"#).ok();
    let stats = bundle.call(&["events", "--stats", "ID"]).json();
    assert_eq!(stats["data"]["pids"], json!({"current": 1, "limit": 20}));
    assert_eq!(stats["data"]["memory"]["usage"]["limit"], 64 * MIB);
    bundle.exec("exec >/dev/null 2>&1; while :; do sleep 999 & done").exits(2, "");
    assert_eq!(bundle.call(&["events", "--stats", "ID"]).json()["data"]["pids"]["current"], 19);
}

#[test]
fn a_cpu_quota_throttles_and_a_cpu_set_narrows() {
    let bundle = Bundle::running("while :; do :; done")
        .with("/linux/resources/cpu", json!({"quota": 20_000, "period": 100_000}))
        .started();
    let throttled = || {
        bundle.call(&["events", "--stats", "ID"]).json()["data"]["cpu"]["throttling"]["throttledPeriods"].as_u64()
    };
    eventually(true, || throttled() > Some(0));
    bundle.call(&["update", "--cpu-quota", "-1", "--cpuset-cpus", "0", "ID"]).ok();
    bundle.exec("nproc").prints("1");
}
