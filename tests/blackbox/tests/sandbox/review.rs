//! `pvisor review`.

use serde_json::json;

use crate::Project;

fn changed() -> Project {
    Project::new(
        "process",
        r#"git init -q; seq 20 >text; seq 100 >old; echo x >mode; echo x >gone; printf '\0\1' >binary; ln -s text link
        git add .; git commit -qm 1
        sb 'sed -i s/10/ten/ text; mkdir d empty; mv old d/new; chmod +x mode; rm gone; printf "\0\2" >binary
            ln -sfn /etc/passwd link; touch .git/HEAD; git status >/dev/null; mkfifo fifo
            echo evil >.git/hooks/pre-commit; git config core.pager evil'"#,
    )
}

#[test]
fn each_kind_of_change_is_listed_and_those_that_run_code_are_pointed_out() {
    let project = changed();
    project.sh("pvisor review $S").prints(
        "M  .git/config\n   ! can run code on the host: git runs commands that its settings name\n\
         A  .git/hooks/pre-commit\n   ! can run code on the host: git runs this hook\n\
         M  binary\nR  old -> d/new\nA  empty  (directory)\nD  gone\n\
         M  link  (symlink to /etc/passwd)\n   ! can run code on the host: it may lead out of the workspace\n\
         M  mode  (mode 644 to 755)\nM  text",
    );
    let report = project.sh("pvisor review --json $S d").json();
    let (change, count) = (&report["changes"][0], report["changes"].as_array().unwrap().len());
    let told = ["path", "status", "from", "conflict", "hazard"].map(|key| &change[key]);
    assert_eq!(json!([count, told]), json!([1, ["d/new", "renamed", "old", false, null]]));
}

#[test]
fn git_applies_the_patch_and_the_rest_is_in_its_comments() {
    let project = changed();
    project
        .sh("pvisor review -p $S >../patch; grep -c '^# +.*evil' ../patch; git apply ../patch")
        .prints("2");
    project
        .sh("pvisor review $S | grep -v '!'")
        .prints("M  .git/config\nA  .git/hooks/pre-commit\nA  empty  (directory)");
    project
        .sh("sb 'echo 21 >>text'; pvisor review -p --color always $S text | tail -1")
        .prints("\x1b[32m+21\x1b[m");
}

#[test]
fn one_line_stands_for_many_but_hides_no_loss() {
    let project = Project::new(
        "process",
        "git init -q; git commit -qm 1 --allow-empty; git pack-refs --all; git branch wip",
    );
    project.sh("sb 'rm .git/{refs,logs/refs}/heads/wip; touch .git/index.lock; mkdir many; touch many/{{1..101},.envrc}'; pvisor review $S | grep -v '!'").prints(
        "D  .git/refs/heads/wip\nA  many/.envrc\nM  .git/  (git's own data: 1 deleted)\nA  many/  (files: 101 written)",
    );
    project.sh("pvisor review $S many | grep -c ^A").prints("102");
    project.sh("sb 'rm -rf .git'; for how in '' -p; do pvisor review $how $S; done | grep -c 'deletes the repository'").prints("2");
}

#[test]
fn a_patch_applies_below_the_top_of_a_repository_and_undoes_nothing_of_the_hosts() {
    let project = Project::new(
        "process",
        "git init -q; mkdir d; cd d; echo 0 | tee a b >/dev/null; sb 'echo 1 | tee a b'",
    );
    project.sh("cd d; echo host >b; pvisor review -p $S | git apply; cat a b").prints("1\nhost");
}

#[test]
fn escape_sequences_and_odd_names_are_text_in_every_output() {
    let project = Project::new(
        "process",
        r#"sb 'printf "safe\033[2K\rhidden\n" >"$(printf "a\033[2J")"; echo 1 >"two words"; echo 2 >"new
line"; echo 3 >"$(printf "\377\302\233")"; ln -s "$(printf "\033]0;x\a")" link; echo 4 >é'"#,
    );
    let all = project.sh(
        "for how in '' --patch --json; do pvisor review $how $S; done; cat ../stages/records/*",
    );
    assert!(
        !all.ok().contains(|c: char| c.is_control() && !"\n\t".contains(c) || c == '\u{fffd}'),
        "{all:#?}"
    );
    assert!(all.stdout.contains(r"# +safe\u{1b}[2K\rhidden"), "{all:#?}");
    let by_name = r#"pvisor apply $S '"a\033[2J"' $'new\nline' 'two words' $'\377\302\233'"#;
    project
        .sh(&format!("mkdir ../copy; pvisor review -p $S | git -C ../copy apply; {by_name}"))
        .prints("applied 4 changes");
    project.sh("pvisor apply $S; diff -r --no-dereference . ../copy").prints("applied 2 changes");
}

#[test]
fn what_is_huge_closed_or_too_deep_stops_neither_review_nor_drop() {
    let project = Project::new(
        "process",
        r#"sb 'truncate -s 1T sparse; mkdir closed; echo x >closed/file; chmod 0 closed/file closed
            python3 -c "
import os
for _ in range(100): os.mkdir(200 * chr(100)); os.chdir(200 * chr(100))"'"#,
    );
    let out = project.sh("pvisor review -p $S | grep -c 'over 64 MiB'; pvisor apply $S sparse closed; stat -c '%s %b' sparse; chmod -R u+rwx closed");
    out.prints("1\napplied 2 changes\n1099511627776 0");
    assert!(out.stderr.contains("4095 bytes"), "{out:#?}");
    project.sh("pvisor drop $S; ls -A ../stages/stages").prints("");
}

#[test]
fn making_a_stage_reads_no_file_and_lists_no_directory_of_the_workspace() {
    let project = Project::new(
        "process",
        "mkdir d; echo x | tee d/a d/b >/dev/null; touch -ad 2001-01-01 . d d/b",
    );
    project.sh("sb 'echo y >>d/a'; pvisor review $S; pvisor apply $S; stat -c %x . d d/b | grep -c ^2001")
        .prints("M  d/a\napplied 1 change\n3");
}
