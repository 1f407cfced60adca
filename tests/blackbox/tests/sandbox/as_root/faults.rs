//! `apply` on a disk that fills, and under a kill at each of its steps.

use crate::{DESCRIBE, Project};

const BEFORE: &str = "mkdir d e; seq 9 | tee a d/old e/old f gone >/dev/null";
const WORK: &str =
    "seq 99999 >a; rm -r d f gone; mkdir f; seq 5 | tee d f/new e/new >/dev/null; ln -s a link";

#[test]
fn a_full_disk_changes_nothing_and_apply_works_once_there_is_room() {
    let script = format!(
        "{DESCRIBE} mount -t tmpfs -o size=256k tmpfs $PWD; cd $PWD; {BEFORE}; describe >../before
        pvisor sandbox --isolation process --name $S sh -c '{WORK}'
        ! pvisor apply $S 2>../err; describe | diff - ../before; grep -c 'no space.*nothing has been applied' ../err
        mount -o remount,size=2m $PWD; pvisor apply $S; wc -l <a"
    );
    let project = Project::new("process", "");
    std::fs::write(project.scene.dir().join("script"), script).unwrap();
    project.sh("unshare --mount bash -eu ../script").prints("1\napplied 8 changes\n99999");
}

#[test]
fn after_a_kill_at_any_step_each_file_is_whole_and_apply_goes_on() {
    let script = format!(
        "{DESCRIBE} cd ..; mkdir wanted; (cd wanted; {BEFORE}; describe >../old; {WORK}; describe >../new); kills=0
        for call in pwrite64 fsync unlinkat mkdirat renameat,renameat2 fchmod rename; do
            for ((nth = 1; ; nth++)); do
                cd $T; rm -r project; mkdir project; cd project; {BEFORE}; sb '{WORK}' 2>/dev/null; status=0
                (strace -o /dev/null -e inject=$call:signal=KILL:when=$nth pvisor apply $S; exit) &>/dev/null || status=$?
                describe | grep -v pvisor-apply | grep -vxFf ../old | grep -vxFf ../new && echo torn at $call $nth
                pvisor apply $S >/dev/null; describe | diff - ../new; pvisor drop $S
                ((status == 137)) || break
                kills=$((kills + 1))
            done
        done
        ((kills > 25)) || echo only $kills kills"
    );
    Project::new("process", "").sh(&script).prints("");
}
