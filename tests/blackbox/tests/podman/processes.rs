use pvisor_blackbox::Scene;

#[test]
fn a_terminal_resizes_and_has_job_control() {
    let scene = Scene::after("mkfifo keys");
    let line =
        "tty >host-tty; stty rows 20 cols 60; podman run --rm -it -v $PWD:/w -w /w busybox sh";
    let mut terminal = scene
        .command(&format!("in_terminal '{line}' <>keys >screen || echo $? >status"))
        .spawn()
        .unwrap();
    let type_in = |keys: &str| scene.sh(&format!("printf '{keys}' >keys")).ok().len();
    scene.eventually("grep -c '/w #' screen", "1");
    type_in("touch waiting; until [ \"$(stty size)\" = \"33 60\" ]; do sleep 0.1; done; ");
    type_in("sh -c \"touch resized; exec sleep 999\"\\r");
    scene.eventually("ls waiting", "waiting");
    scene.sh("stty -F $(<host-tty) rows 33").ok();
    scene.eventually("ls resized", "resized");
    type_in("\\032");
    scene.eventually("grep -c Stopped screen", "1");
    type_in("kill -KILL %%1; wait; sh -c \"touch again; exec sleep 999\"\\r");
    scene.eventually("ls again", "again");
    type_in("\\003");
    scene.eventually("grep -c '\\^C' screen", "1");
    type_in("exit $?\\r");
    scene.eventually("cat status", "130");
    terminal.wait().unwrap();
}

#[test]
fn an_exec_has_its_own_terminal_user_and_input() {
    let scene = Scene::after("podman run -d --name $N busybox; mkfifo keys");
    scene
        .sh("in_terminal \"podman exec -it -u 9 $N sh -c 'stat -c %u \\$(tty); exit 4'\" <>keys")
        .exits(4, "9\r");
    scene.sh("seq 5 | podman exec -i $N tail -n1").prints("5");
    scene.sh("podman exec $N absent").exits(127, "");
}

#[test]
fn health_checks_stop_signals_and_restarts_work() {
    let options = "--init --health-cmd 'test -e /healthy' --stop-signal USR2 -v $PWD:/w";
    let script =
        "echo started >>/w/starts; trap \"exit 5\" USR2; touch /w/ready; sleep 9999 & wait";
    let scene =
        Scene::after(&format!("podman run -d --name $N {options} busybox sh -c '{script}'"));
    scene.sh("podman healthcheck run $N").exits(1, "unhealthy");
    scene.sh("podman exec $N touch /healthy; podman healthcheck run $N").prints("");
    scene.eventually("ls ready", "ready");
    scene.sh("podman stop -t 100 $N >/dev/null; podman wait $N").prints("5");
    scene.sh("podman start $N >/dev/null; podman healthcheck run $N").prints("");
    scene.eventually("wc -l <starts", "2");
}

#[test]
fn a_container_that_fails_is_restarted_as_often_as_asked() {
    let scene = Scene::after(
        "podman run -d --name $N --restart on-failure:1 -v $PWD:/w busybox sh -c 'echo >>/w/runs; exit 1'",
    );
    scene.eventually(
        "echo $(wc -l <runs) $(podman inspect -f '{{.State.Status}} {{.RestartCount}}' $N)",
        "2 exited 1",
    );
}

#[test]
fn pause_update_stats_and_top_work_on_a_running_container() {
    let scene = Scene::after("podman run -d --name $N -m 64m busybox sleep 4242");
    scene.sh("podman pause $N >/dev/null; podman inspect -f '{{.State.Status}}' $N; podman unpause $N >/dev/null").prints("paused");
    let limit = "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes";
    scene
        .sh(&format!(
            "podman update -m 96m --memory-swap 96m $N >/dev/null; podman exec $N sh -c '{limit}'"
        ))
        .prints("100663296");
    scene.sh("podman stats --no-stream --format '{{.MemUsage}}' $N | grep -c '^[1-9]'").prints("1");
    scene.sh("podman top $N pid args | tail -n+2 | xargs").prints("1 sleep 4242");
}
