//! mini-swe-agent as it comes from PyPI, with its Docker environment and a scripted model.
//! Run under `tests/engines --docker --image debian`, with its program in `$TEST_MINI_SWE_AGENT`.

use pvisor_blackbox::Scene;
use serde_json::{Value, json};

const STEPS: [&str; 5] = [
    "git init -q . && printf 'def double(n):\\n    return n + 2\\n' >maths.py && git add . && uname -r",
    "python3 -Bc 'import maths; assert maths.double(5) == 10'",
    "sed -i 's/n + 2/n * 2/' maths.py",
    "python3 -Bc 'import maths; assert maths.double(5) == 10; print(\"fixed\")'",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; git diff --no-color | tail -n2",
];

#[test]
fn mini_swe_agent_fixes_a_bug_through_its_docker_environment() {
    let scene = Scene::default();
    let reply = |command| {
        let extra = json!({"actions": [{"command": command}], "cost": 0.0});
        json!({"role": "assistant", "content": "The next step.", "extra": extra})
    };
    let settings = json!({
        "agent": {"system_template": "Work in bash.", "instance_template": "{{task}}"},
        "model": {"model_class": "deterministic", "model_name": "script", "outputs": STEPS.map(reply)},
        "environment": {"environment_class": "docker", "image": "debian", "cwd": "/srv", "timeout": 120},
    });
    std::fs::write(scene.dir().join("settings.yaml"), settings.to_string()).unwrap();
    let run = "MSWEA_CONFIGURED=1 MSWEA_GLOBAL_CONFIG_DIR=$PWD $TEST_MINI_SWE_AGENT --agent-class default \
        -c settings.yaml -t 'Fix double.' -o run.json >&2; cat run.json";
    let run = scene.sh(run).json();

    assert_eq!(run["info"]["exit_status"], "Submitted", "{run:#}");
    assert_eq!(run["info"]["submission"], "-    return n + 2\n+    return n * 2\n");
    let seen = run["messages"].as_array().unwrap().iter().map(|message| &message["extra"]);
    let seen: Vec<&Value> = seen.filter(|extra| extra["returncode"].is_number()).collect();
    assert_eq!(Vec::from_iter(seen.iter().map(|it| it["returncode"].clone())), [0, 1, 0, 0]);
    let is_hosts = seen[0]["raw_output"] == scene.sh("uname -r").stdout;
    assert_eq!(is_hosts, pvisor_blackbox::runtime().ends_with("runc"), "{:#}", seen[0]);
    scene.eventually("docker ps -aq --filter name=minisweagent", "");
}
