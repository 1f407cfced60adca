//! `pvisor apply`.

use crate::Project;

#[test]
fn chosen_paths_are_taken_and_the_rest_stays_staged() {
    let project = Project::new(
        "process",
        "echo 0 | tee a ab >/dev/null; sb 'echo 1 | tee a ab; mkdir -p d/e; touch d/e/{f,g}'",
    );
    project
        .sh("pvisor apply $S ./a $PWD/d/e/f; cat a ab; ls d/e")
        .prints("applied 2 changes\n1\n0\nf");
    project.sh("echo 2 >a; pvisor review $S; sb 'cat a ab'").prints("M  ab\nA  d/e/g\n2\n1");
    project.sh("pvisor apply $S a").fails(1, &["no change at a"]);
    project.sh("pvisor apply $S ../home/ab").fails(1, &["is not in"]);
}

#[test]
fn a_file_that_the_host_has_changed_during_the_run_or_since_is_refused() {
    let project = Project::new(
        "process",
        "mkdir d; for name in during since touched same d/removed free; do echo 0 >$name; done",
    );
    project.sh(
        "{ await 'grep up ../out'; echo host >during; rm d/removed; } | sb 'for name in *e during *ed d/* both; do [ -d $name ] || echo 1 >>$name; done; echo up; cat' >../out
        echo host | tee since >both; touch touched; echo 1 >>same",
    ).ok();
    project
        .sh("pvisor apply $S")
        .fails(1, &["both, d/removed, during, since meanwhile", "--force"]);
    project
        .sh("cat free; pvisor apply --skip-conflicts $S; cat since free")
        .prints("0\napplied 2 changes\nhost\n0\n1");
    project
        .sh("pvisor apply --force $S since; cat since during")
        .prints("applied 1 change\n0\n1\nhost");
}

#[test]
fn what_the_host_adds_to_a_deleted_directory_is_never_deleted() {
    let project = Project::new(
        "process",
        "mkdir d e; touch d/old e/old; sb 'rm -r d e; touch e'; touch d/new e/new; sb true",
    );
    project.sh("pvisor apply $S").fails(1, &["changed e meanwhile"]);
    project.sh("pvisor apply --skip-conflicts $S >/dev/null; ls d e").prints("d:\nnew\n\ne:\nnew");
}

#[test]
fn a_directory_that_the_host_swaps_is_a_conflict_and_its_own_work_beside_a_move_is_none() {
    let project = Project::new(
        "process",
        "mkdir d other e; echo 0 | tee old d/a e/a >/dev/null; echo other >other/a",
    );
    project
        .sh("{ await 'grep up ../out'; mv d kept; mv other d; touch swap; rm swap; chmod 700 e; } |
            sb 'mv old new; echo 1 >>new; echo 1 >>d/a; touch e/b; echo up; cat' >../out")
        .ok();
    project
        .sh("pvisor apply --skip-conflicts $S; cat new d/a; stat -c %a e")
        .prints("applied 3 changes\n0\n1\nother\n700");
}

#[test]
fn what_the_host_undoes_can_be_applied_again_in_its_order_of_time() {
    let project =
        Project::new("process", "mkdir d; echo 0 >d/a; sb 'echo 1 >z; sleep 0.1; echo 1 >d/a'");
    project
        .sh("pvisor apply $S; echo 0 >d/a; rm z; pvisor review $S")
        .prints("applied 2 changes\nM  d/a\nA  z");
    project
        .sh("(cd d; pvisor review $S .); pvisor apply $S; [ d/a -nt z ]")
        .prints("M  d/a\napplied 2 changes");
    for verb in ["apply", "drop"] {
        project.sh(&format!("pvisor {verb} ${{S%?}}")).fails(1, &["no stage"]);
    }
}

#[test]
fn no_link_of_either_side_leads_a_write_out_of_the_workspace() {
    let project = Project::new(
        "process",
        "mkdir ../outside was-dir swapped; echo 0 | tee ../outside/file was-dir/file >/dev/null
        ln -s ../outside was-link; ln -s ../outside/file to-file; ln ../outside/file hard
        sb \"rm -r was-* to-file; ln -s $T/outside was-dir; mkdir was-link
            echo 1 | tee was-link/file to-file swapped/file hard; cp /bin/true suid; chmod 6755 suid
            mkdir .pvisor-apply-$S; ln -s $T/outside/file .pvisor-apply-$S/0\"
        rmdir swapped; ln -s ../outside swapped",
    );
    project.sh("pvisor apply $S swapped/file").fails(1, &["meanwhile"]);
    project.sh("pvisor apply $S was-link/file; pvisor apply --force $S").ok();
    project
        .sh("ls ../outside; cat ../outside/file was-link/file swapped/file; stat -c %a suid")
        .prints("file\n0\n1\n1\n755");
}

#[test]
fn looking_at_a_repository_on_both_sides_is_no_conflict() {
    for version in [2, 4] {
        let project = Project::new(
            "process",
            &format!(
                "git init -q; echo 0 >a; git add a; git commit -qm 1; git update-index --index-version {version}"
            ),
        );
        project.sh("sb 'touch -d 2001-01-01 a; git status -s'; pvisor review $S").prints("");
        project
            .sh("sb 'git mv a b; git commit -qm 2'; touch -d 2002-01-01 a; git status -s")
            .prints("");
        project.sh("pvisor apply $S >/dev/null; git status -s; git fsck; git ls-files").prints("b");
    }
}
