use pvisor_blackbox::Scene;

const STATUS: &str = "ctr tasks ls | awk -v id=$N '$1 == id { print $3 }'";

#[test]
fn an_exec_reads_its_input_to_the_end_and_can_be_signalled() {
    let scene = Scene::after("ctr_run -d --null-io $N");
    scene.sh("seq 100000 | ctr tasks exec --exec-id a $N wc -l").prints("100000");
    let script = r#"
        ctr tasks exec --exec-id b $N sh -c 'trap "exit 9" USR1; echo up; while :; do sleep 0.1; done' >out &
        until [ -s out ]; do sleep 0.1; done
        until ctr tasks kill --exec-id b -s USR1 $N; do sleep 0.1; done; wait $!"#;
    scene.sh(script).exits(9, "");
    scene.sh("ctr tasks exec --exec-id c $N absent").fails(1, &["executable file not found"]);
    scene.sh("ctr tasks ps $N | tail -n+2 | wc -l").prints("1");
}

#[test]
fn a_terminal_has_the_clients_size() {
    let scene = Scene::after("mkfifo keys");
    let script = r#"
        echo 'until [ "$(stty size 2>&1)" = "31 97" ]; do sleep 0.1; done; tty; exit 5' >probe
        in_terminal "stty rows 31 cols 97; ctr_run --rm -t $N sh -c \"\$(cat probe)\"" <>keys | tr -d '\r'"#;
    scene.sh(script).exits(5, "/dev/pts/0");
}

#[test]
fn a_task_pauses_and_resumes_and_is_not_deleted_while_it_runs() {
    let scene = Scene::after("ctr_run -d --null-io $N");
    scene.sh(&format!("ctr tasks pause $N; {STATUS}")).prints("PAUSED");
    scene.sh("ctr tasks exec --exec-id a $N true").fails(1, &["paused"]);
    scene.sh(&format!("ctr tasks resume $N; {STATUS}")).prints("RUNNING");
    scene.sh("ctr tasks rm $N").fails(1, &["failed precondition"]);
    scene.sh("ctr tasks kill -s KILL $N").ok();
    scene.eventually(STATUS, "STOPPED");
    scene.sh("ctr tasks kill $N").fails(1, &["process already finished"]);
}

#[test]
fn output_goes_to_a_file_or_to_a_logging_program() {
    let scene = Scene::after(
        r#"printf '#!/bin/sh\nexec 5>&-\n{ echo "$1 ${CONTAINER_ID##*-}"; /bin/cat <&3 & /bin/cat <&4; wait; } >>"$2"\n' >logger
        chmod +x logger"#,
    );
    let script = r#"
        ctr_run -d --log-uri="file://$PWD/a%20dir/log" $N-file sh -c 'echo out; echo err >&2'
        ctr_run -d --log-uri="binary://$PWD/logger?to=$PWD/logged" $N-binary sh -c 'echo out; echo err >&2'"#;
    scene.sh(script).ok();
    scene.eventually("sort 'a dir/log'; sort logged", "err\nout\nerr\nout\nto binary");
    scene.sh("ctr_run -d --log-uri=binary:///absent $N-none").fails(1, &["/absent"]);
}

#[test]
fn metrics_and_oom_events_are_the_containers_own() {
    let scene = Scene::after(
        "ctr_run -d --null-io --memory-limit=$((64 << 20)) $N sh -c 'dd if=/dev/zero bs=40M count=1 | sleep 9999'",
    );
    let usage =
        "ctr tasks metrics $N | awk '$1 ~ /^memory.usage(_in_bytes)?$/ { print int($2 / 2^23) }'";
    scene.eventually(usage, "5");
    let script = r#"
        ctr events >events & trap "kill $!" EXIT
        until [ -s events ]; do ctr images label localhost/busybox:1 seen=$N >/dev/null; done
        ctr tasks exec --exec-id a $N dd if=/dev/zero of=/dev/null bs=100M count=1 || echo $?
        until grep -q "/tasks/oom.*$N" events; do sleep 0.1; done"#;
    scene.sh(script).prints("137");
}
