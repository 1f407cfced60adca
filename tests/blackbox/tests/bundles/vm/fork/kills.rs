//! Each of our processes is killed after each step that a command logs.

use pvisor_blackbox::{Bundle, on_kvm};

use super::Family;

/// Runs `$COMMAND`, and kills `$VICTIM` once it has logged `$STEP` steps. Prints how many it logged,
/// and what it said if it failed.
const KILL_AFTER: &str = r#"
    : >log
    $PVISOR_BIN --root state --debug --log log $COMMAND </dev/null >said 2>&1 &
    command=$!
    until (($(grep -c phase log) >= STEP)) || ! kill -0 $command 2>/dev/null; do sleep 0.01; done
    pid=$command
    [ $VICTIM = command ] || pid=$(jq ".$VICTIM.pid // empty" state/first/state.json 2>/dev/null) || :
    [ -z "$pid" ] || kill -KILL $pid 2>/dev/null || :
    wait $command 2>/dev/null || [ $? = 137 ] || [ -s said ] || echo "it failed in silence"
    ! grep -h panicked said log || :
    grep -c phase log || :"#;

fn kill_at_each_step(command: &str) {
    let is_create = command.starts_with("run");
    for victim in ["command", "monitor", "stand_in"] {
        for step in 1.. {
            let family = Family::new(Bundle::running("exec sh"), "");
            if !is_create {
                family.run("first");
                family.ask("first", "word=remembered; echo acknowledged >/note");
            }
            if command.starts_with("rollback") {
                family.checkpoint("first", "saved");
            }
            let case = format!("COMMAND=\"{command}\" VICTIM={victim} STEP={step}");
            let logged = family.sh(&format!("{case}{KILL_AFTER}"));
            let logged: u32 = logged.ok().parse().unwrap_or_else(|_| panic!("{case}: {logged:#?}"));
            if !is_create {
                assert_eq!(family.bundle.read("rootfs/note"), "acknowledged\n", "{case}");
            }
            // A rollback that is cut short has no VM to go on with.
            if victim == "command" && !is_create && !command.starts_with("rollback") {
                assert_eq!(family.ask("first", "echo $word"), "remembered", "{case}");
            }
            // The makers of a fork's children clear up after the command has gone.
            family.sh("while pgrep -f \"[-]-root state --debug --log log fork.*$ID\"; do sleep 0.1; done").ok();
            family.sh("for id in first child-$ID; do rt delete --force $id; done").prints("");
            family.delete_all();
            if logged < step {
                break;
            }
        }
    }
}

#[test]
#[ignore = "long"]
fn no_kill_during_a_start_an_exec_or_an_offload_hangs_loses_a_write_or_leaves_anything() {
    ["run -d first", "exec first true", "offload first"].into_iter().for_each(kill_at_each_step);
}

#[test]
#[ignore = "long"]
fn no_kill_during_a_checkpoint_a_fork_or_a_rollback_does_either() {
    let checkpoint = "checkpoint --leave-running --image-path saved first";
    let commands = [checkpoint, "fork first child-$ID", "rollback first saved"];
    // The emulated engine refuses them at once.
    commands.into_iter().take(if on_kvm() { 3 } else { 2 }).for_each(kill_at_each_step);
}
