//! File work at full size. Only `make test-full` runs these, under `tests/engines`.

use pvisor_blackbox::{Bundle, Scene};
use serde_json::{Value, json};

#[test]
fn a_docker_daemon_runs_in_a_privileged_container() {
    let scene = Scene::after("mkdir storage");
    // The host's Docker is Debian's, as the image is. Its storage needs a volume under runc too.
    let options = "--privileged -v /usr:/usr:ro -v $PWD/storage:/var/lib/docker -v $PWD:/w";
    let script = "export PATH=/usr/sbin:/usr/bin
        dockerd --bridge none --iptables=false --storage-driver overlay2 >/w/log 2>&1 &
        until docker info >/dev/null 2>&1; do kill -0 $! || { tail /w/log >&2; exit 1; }; sleep 1; done
        tar -C /bin -c busybox | docker import - inner >/dev/null
        docker run --name run --network none inner /busybox sh -c 'echo made >/f; rm /busybox'
        docker diff run | sort; docker cp run:/f - | tar -xO";
    std::fs::write(scene.dir().join("script"), script).unwrap();
    scene
        .sh(&format!("podman run --rm {options} debian sh -e /w/script"))
        .prints("A /f\nD /busybox\nmade");
}

mod vm {
    use super::*;

    fn inspect(bundle: &Bundle) -> Value {
        bundle.call(&["inspect", "--json", "ID"]).json()
    }

    #[test]
    fn seven_tools_take_few_round_trips_on_a_cold_rootfs() {
        let bundle = Bundle::idle().with("/root/path", "merged");
        let stage = pvisor_blackbox::repository().join("tests/bench/files/stage");
        let layers = format!("lowerdir=$({stage:?})/root,upperdir=upper,workdir=work");
        bundle.sh(&format!("mkdir upper work merged; mount -t overlay -o {layers} o merged")).ok();
        let bundle = bundle.started();

        bundle.exec("/bench/workload run seven-tools").ok();
        let files = inspect(&bundle)["counters"]["files"]["rootfs"].take();
        bundle.exec("/bench/workload check seven-tools").ok();
        bundle.sh("rt delete --force $ID; umount merged").ok();

        let counts = files["requests"].as_object().unwrap().values();
        let round_trips: u64 = counts.filter_map(Value::as_u64).sum();
        assert!(round_trips <= 10_000, "{round_trips}: {files:#}");
        assert_eq!(files["lost"], json!(0));
    }

    #[test]
    fn half_a_million_files_take_few_descriptors_and_memory_in_proportion() {
        const FILES: u64 = 500_000;
        let bundle =
            Bundle::idle().with_volume(&["bind"]).with("/linux/resources/memory/limit", 2u64 << 30);
        let make = "cd volume; mount -t tmpfs -o nr_inodes=0 t .; cd $PWD; \
            for d in $(seq 500); do mkdir $d; (cd $d; seq 1000 | xargs touch); done";
        bundle.sh(make).ok();
        let bundle = bundle.started();

        bundle.exec("find /v -type f | wc -l").prints(&FILES.to_string());
        let monitor = format!("/proc/{}", inspect(&bundle)["monitor_pid"]);
        let open = std::fs::read_dir(format!("{monitor}/fd")).unwrap().count();
        let heap = format!("awk '/^RssAnon/ {{ print $2 * 1024 }}' {monitor}/status");
        let heap: u64 = bundle.sh(&heap).ok().parse().unwrap();
        bundle.sh("rt delete --force $ID; umount volume").ok();

        println!("{open} descriptors, {} bytes for each file", heap / FILES);
        assert!(open < 512 && heap < FILES * 800, "{open} descriptors, {heap} bytes");
    }
}
