mod vm {
    use crate::{in_pod, pod};

    /// One figure a line. The sandbox sees the guest's kernel, whose caches it drops first.
    const USE: &str = r#"
        monitor=$($PVISOR_BIN inspect --json $N | jq .monitor_pid) shim=$(ps -o ppid= $(task_pid $N) | tr -d ' ')
        grep -c $N /proc/self/mountinfo
        for pid in $shim $monitor; do
            ls /proc/$pid/fd | wc -l
            awk '/^RssAnon/ { anon = $2 } END { print anon }' /proc/$pid/status
        done
        member --rm --privileged $N-probe sh -c '
            sleep 3; echo 3 >/proc/sys/vm/drop_caches; sleep 3
            cut -f1 /proc/sys/fs/file-nr
            cut -d" " -f4 /proc/loadavg | cut -d/ -f2
            awk "/^(SUnreclaim|AnonPages|Shmem|Percpu|KernelStack):/ { sum += \$2 } END { print sum }" /proc/meminfo'"#;

    #[test]
    fn a_hundred_restarts_leave_mounts_descriptors_and_memory_flat() {
        let scene = pod();
        let create = "mkdir v; member --null-io --memory-limit=$((32 << 20)) --mount=type=bind,src=$PWD/v,dst=/v,options=rbind $N-a \
            sh -c 'echo >>/v/runs'";
        scene.sh(&in_pod(create)).ok();
        let use_after = |restarts: u32| -> Vec<i64> {
            for _ in 0..restarts {
                scene.sh("ctr tasks start --null-io $N-a").ok();
            }
            scene.sh(&in_pod(USE)).ok().lines().map(|line| line.parse().unwrap()).collect()
        };
        let (before, after) = (use_after(9), use_after(100));
        scene.sh("wc -l <v/runs").prints("110");

        // A leak of one descriptor or task a restart, or of 20 KiB, goes beyond each margin.
        let emulated = scene.sh("$PVISOR_BIN inspect --json $N").json()["engine"] == "emulated";
        let margins = [
            ("host mounts", 0),
            ("the shim's descriptors", 2),
            ("the shim's KiB", 512),
            ("the monitor's descriptors", 2),
            // On kvm this includes the guest's RAM, which the host gets back in pieces of 2 MiB.
            ("the monitor's KiB", if emulated { 1024 } else { 32 << 10 }),
            ("the guest's open files", 64),
            ("the guest's tasks", 16),
            ("the guest's KiB", 2000),
        ];
        assert_eq!(after.len(), margins.len());
        for (index, (what, margin)) in margins.into_iter().enumerate() {
            assert!(after[index] - before[index] <= margin, "{what}: {before:?}, then {after:?}");
        }
    }
}
