//! Docker habits. Run under `tests/engines --docker`.

use pvisor_blackbox::Scene;

#[test]
fn run_passes_streams_and_exit_codes() {
    let scene = Scene::after("mkfifo keys");
    scene
        .sh("seq 100000 | docker run --rm -i --init busybox sh -c 'tail -n1; exit 7'")
        .exits(7, "100000");
    scene.sh("in_terminal 'docker run --rm -it busybox tty' <>keys").prints("/dev/pts/0\r");
    scene.sh("docker run --rm busybox absent").exits(127, "");
    scene.sh("docker run --rm busybox /etc/passwd").exits(126, "");
}

#[test]
fn top_shows_the_containers_processes_with_their_users() {
    let scene = Scene::after(
        "docker run -d --name $N busybox sleep 1001; docker exec -d -u 4321 $N sh -c 'sleep 1002; :'",
    );
    scene.eventually(
        "docker top $N -o pid,uid,args | tail -n+2 | awk '{ $1 = \"\"; print }' | sort",
        " 0 sleep 1001\n 4321 sh -c sleep 1002; :\n 4321 sleep 1002",
    );
}

#[test]
fn stats_follow_the_workloads_memory_and_cpu() {
    let hog = "dd if=/dev/zero bs=150M count=1 | while :; do :; done";
    let scene = Scene::after(&format!("docker run -d --name $N -m 300m busybox sh -c '{hog}'"));
    let figures = "docker stats --no-stream --format '{{.MemUsage}} {{.CPUPerc}}' $N";
    scene.eventually(
        &format!("{figures} | awk '{{ print ($1 ~ /MiB/ && $1 + 0 > 150 && $4 + 0 > 10) }}'"),
        "1",
    );
}

#[test]
fn an_oom_kill_shows_and_an_ordinary_kill_does_not() {
    let scene = Scene::default();
    scene.sh("docker run --name $N --oom-score-adj 900 -m 32m --memory-swap 32m busybox dd if=/dev/zero of=/dev/null bs=100M count=1").exits(137, "");
    scene.eventually("docker inspect -f '{{.State.OOMKilled}}' $N", "true");
    scene.sh("docker run -d --name $N-b -m 32m busybox; docker kill $N-b").ok();
    scene.eventually(
        "docker inspect -f '{{.State.ExitCode}} {{.State.OOMKilled}}' $N-b",
        "137 false",
    );
}

#[test]
fn cp_commit_diff_and_export_work_on_a_running_container() {
    let scene = Scene::after("echo in >given; docker run -d --name $N busybox");
    scene.sh("docker exec $N cat /given").exits(1, "");
    scene.sh("docker cp given $N:/; docker exec $N sh -c 'cat /given; echo out >/made'; docker cp $N:/made .; cat made").prints("in\nout");
    scene.sh("docker diff $N | sort").prints("A /given\nA /made");
    scene.sh("docker export $N | tar -xO made").prints("out");
    scene.sh("docker commit $N $N >/dev/null; docker run --rm $N cat /made").prints("out");
}

#[test]
fn a_build_keeps_deletions_and_modes_between_steps() {
    let steps = "FROM busybox\\nRUN mkdir /d && touch /d/a /d/b && chmod 4711 /d/b\\nRUN rm /d/a";
    let scene = Scene::after(&format!(
        "printf '{steps}' | DOCKER_BUILDKIT=0 docker build -q --force-rm -t $N -"
    ));
    scene.sh("docker run --rm $N sh -c 'stat -c \"%n %a\" /d/*'").prints("/d/b 4711");
}

#[test]
fn health_checks_updates_and_restart_policies_work() {
    let options =
        "--health-cmd 'test -e /w/ok' --health-interval 1s --restart on-failure -v $PWD:/w";
    let script = "echo >>/w/runs; until rm /w/fail 2>/dev/null; do sleep 0.2; done; exit 1";
    let scene = Scene::after(&format!(
        "touch ok; docker run -d --name $N {options} busybox sh -c '{script}'"
    ));
    scene.eventually("docker inspect -f '{{.State.Health.Status}}' $N", "healthy");
    scene.sh("docker update --cpuset-cpus 0 --pids-limit 77 $N >/dev/null; docker exec $N nproc; touch fail").prints("1");
    scene.eventually("wc -l <runs", "2");
}

mod vm {
    use pvisor_blackbox::Scene;

    #[test]
    #[ignore = "long: runs in make test-full"]
    fn a_container_starts_from_its_checkpoint_with_its_memory_and_its_network() {
        let server = "mkdir /dev/www; cat /proc/sys/kernel/random/uuid >/dev/www/id; exec httpd -f -h /dev/www";
        let scene = Scene::after(&format!("docker run -d --name $N busybox sh -c '{server}'"));
        let visit = "timeout 20 busybox wget -Y off -qO- $(docker inspect -f '{{.NetworkSettings.IPAddress}}' $N)/id";
        scene.eventually(&format!("{visit} | tee id | wc -c"), "37");
        let id = scene.sh("cat id");
        if scene.checkpoint("docker checkpoint create --leave-running $N early") {
            scene.sh(visit).prints(id.ok());
            scene.sh("docker exec $N touch /dev/later; docker checkpoint create $N late").ok();
            for (name, listing) in [("late", "/dev/later"), ("early", "")] {
                scene.sh(&format!("docker stop -t 0 $N; docker start --checkpoint {name} $N")).ok();
                scene.eventually(visit, id.ok());
                scene.sh("docker exec $N find /dev -name later").prints(listing);
            }
        }
        scene.sh(visit).prints(id.ok());
    }
}
