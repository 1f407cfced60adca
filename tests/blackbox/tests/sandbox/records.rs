//! Run records, and `pvisor replay`.

use serde_json::json;

use crate::Project;

with_each_isolation!(a_record_says_what_ran_and_holds_no_value);

fn a_record_says_what_ran_and_holds_no_value(isolation: &'static str) {
    let project = Project::new(isolation, "");
    project.sh("sb --env KEY=hunter22 'echo $KEY | wc -c >a; : hunter22; getent hosts a.test; exit 3' 2>/dev/null").exits(2, "");
    let record = project.sh("cat $(pvisor review --json $S | jq -r .record)").json();
    let engine =
        (isolation == "vm").then(|| if pvisor_blackbox::on_kvm() { "kvm" } else { "emulated" });
    let (connection, held) = (&record["connections"][0], &record["confinement"]);
    assert_eq!(
        json!([
            record["isolation"],
            held["engine"],
            held["seccomp"],
            record["exit_status"],
            record["env"]
        ]),
        json!([isolation, engine, isolation == "process", 2, ["KEY"]])
    );
    assert_eq!(json!([connection["to"], connection["allowed"]]), json!(["a.test", false]));
    assert_eq!(record["changes"]["a"]["type"], "file");
    assert!(record["resources"]["peak_memory"].as_u64().unwrap() > 1 << 20, "{record:#}");
    assert!(record["started"].as_str() < record["ended"].as_str(), "{record:#}");
    project.sh("! grep -rl hunter22 ../stages").prints("");
}

#[test]
fn a_replay_runs_every_command_of_the_stage_and_says_what_differs() {
    let project = Project::new(
        "process",
        "echo 1 >in; sb 'cp in copy'; sb --env KEY=hunter22 'echo hunter22 >>copy; echo said; grep -q 1 in'",
    );
    project.sh("pvisor replay $S").fails(125, &["KEY", "--env"]);
    project
        .sh("KEY=hunter22 pvisor replay $S; ls ../stages/stages | wc -l")
        .prints("nothing differs\n1");
    project
        .sh("pvisor drop $S; echo 2 >in; pvisor replay -e KEY=hunter22 $(ls ../stages/records/$S-* | tail -1)")
        .exits(1, "run 2: exit status 1, not 0\ncopy: changed in another way");
    project.sh("pvisor review replay; ls").prints("A  copy\nin");
    project.sh("pvisor replay in").fails(125, &["run record"]);
}
