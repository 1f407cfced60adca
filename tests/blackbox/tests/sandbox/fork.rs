//! `fork` and `rollback` of a sandbox.

use pvisor_blackbox::{on_kvm, repository};

use crate::{Background, Project};

/// `ask ID SCRIPT` has a shell that reads `$T/ID.in` run the script, and prints its output.
const ASK: &str = r#"ask() {
    local start; start=$(wc -l <"$T/$1.out")
    echo "{ $2; } 2>&1; echo -end-" >"$T/$1.in"
    await "tail -n +$((start + 1)) $T/$1.out | grep -qx -- -end-"
    tail -n +$((start + 1)) "$T/$1.out" | head -n -1
}; "#;

/// With a shell on the stage `$S`. On the emulated engine there is none, once this has seen the refusal.
fn running(options: &str) -> Option<(Background, Project)> {
    let project = Project::new(
        "vm",
        "mkdir src; echo old | tee src/a src/b gone; mkfifo $T/$S.in; : >$T/$S.out",
    );
    let start = format!("exec pvisor sandbox --name $S {options} sh <>$T/$S.in >>$T/$S.out 2>&1");
    let shell = project.spawn(&start);
    let prepare = "word=kept; echo new >src/a; rm gone; echo home >~/note; echo tmp >/tmp/note";
    project.sh(&format!("{ASK} ask $S '{prepare}'")).prints("");
    if !on_kvm() {
        project.sh("pvisor fork $S $S-a").fails(1, &["emulated engine"]);
    }
    on_kvm().then_some((shell, project))
}

#[test]
#[ignore = "long"]
fn each_child_has_a_stage_of_its_own_to_review_and_apply() {
    let Some((_shell, project)) = running("--env SECRET=passed-on") else { return };
    let fork = "mkfifo $T/$S-{a,b,c}.in; pvisor allow $S 192.0.2.1; pvisor fork --stdio $T $S $S-a $S-b
        for id in $S-a $S-b $S; do ask $id \"word=\\$word${id#$S}; echo ${id#$S} >>src/b; echo ${id#$S} >>~/note\"; done
        pvisor delete --force $S; pvisor drop $S; pvisor fork --stdio $T $S-a $S-c
        ask $S-c 'echo $word $SECRET; cat src/* ~/note /tmp/note; ls'; pvisor exec $S-b cat src/b";
    project
        .sh(&format!("{ASK}{fork}"))
        .prints("kept-a passed-on\nnew\nold\n-a\nhome\n-a\ntmp\nsrc\nold\n-b");
    project.sh("pvisor fork $S-a $S-d $S-b").fails(1, &["already exists"]);

    let end = "echo 'exit 3' >$T/$S-b.in; await \"pvisor review $S-b\"; pvisor review $S-b
        jq -c '[.exit_status, .later]' $(pvisor review $S-b --json | jq -r .record)";
    let rules = r#"[3,[{"allows":true,"rule":"192.0.2.1"}]]"#;
    project.sh(end).prints(&format!("D  gone\nM  src/a\nM  src/b\n{rules}"));
    project.sh("pvisor fork $S-a $S-d $S-b").fails(1, &["a stage", "already"]);
    let apply = "pvisor delete --force $S-a; pvisor delete --force $S-c; pvisor apply $S-c >&2
        pvisor drop $S-{a,b,c}; ls; cat src/*; ls $T/stages/stages; pvisor list -q | grep $S || :";
    project.sh(apply).prints("src\nnew\nold\n-a");
}

#[test]
#[ignore = "long"]
fn a_rollback_undoes_the_sandboxs_changes_and_leaves_the_hosts() {
    let Some((mut shell, project)) = running("") else { return };
    let back = "pvisor checkpoint --leave-running --image-path $T/saved $S
        mkdir docs; echo mine | tee docs/hosts notes >/dev/null
        ask $S 'word=lost; rm -r src ~/note; echo x | tee -a gone extra /tmp/note docs/own notes >/dev/null'
        pvisor rollback $S $T/saved
        ask $S 'echo $word; cat src/* ~/note /tmp/note notes; ls . docs | xargs'
        echo later >src/b; echo 'exit 4' >$T/$S.in";
    let wanted = "kept\nnew\nold\nhome\ntmp\nmine\n.: docs notes src docs: hosts";
    project.sh(&format!("{ASK}{back}")).prints(wanted);
    assert_eq!(shell.0.wait().unwrap().code(), Some(4));
    project.sh("pvisor review $S").prints("D  gone\nM  src/a");
}

#[test]
#[ignore = "long"]
fn the_example_applies_the_best_of_eight_attempts() {
    let example = repository().join("integration/rollouts");
    let project = Project::new("vm", &format!("cp -r {example:?}/project/. ."));
    let run = project.sh(&format!("{example:?}/best-of-eight"));
    if on_kvm() {
        assert!(run.ok().starts_with("attempt 5 passes 5 tests\n"), "{run:#?}");
        project.sh("ls build || ./prepare; ./score").prints("5");
    } else {
        run.fails(1, &["emulated engine"]);
    }
    project.sh("ls $T/stages/stages").prints("");
}
