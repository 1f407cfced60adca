use pvisor_blackbox::Scene;

#[test]
fn members_of_a_pod_share_localhost_ipc_and_a_hostname() {
    let scene =
        Scene::after("echo served >page; podman pod create --name $N --share net,ipc,uts,pid");
    scene.sh("podman run -d --pod $N -v $PWD:/w busybox sh -c 'echo shared >/dev/shm/f; exec httpd -f -p 127.0.0.1:80 -h /w'").ok();
    let visit = "until wget -qO- 127.0.0.1/page; do sleep 0.2; done; cat /dev/shm/f; pidof httpd | wc -w; [ $(hostname) = $0 ]";
    scene
        .sh(&format!("podman run --rm --pod $N busybox sh -c '{visit}' $N"))
        .prints("served\nshared\n1");
    scene.sh("podman run --rm --pod $N busybox absent").exits(127, "");
    scene
        .sh("podman pod restart $N >/dev/null; podman pod inspect -f '{{.State}}' $N")
        .prints("Running");
}

#[test]
fn a_container_can_join_the_network_of_another() {
    let scene = Scene::after(
        "echo served >page; podman run -d --name $N -m 32m -v $PWD:/w busybox httpd -f -p 127.0.0.1:80 -h /w",
    );
    let visit = "until wget -qO- 127.0.0.1/page; do sleep 0.2; done; dd if=/dev/zero of=/dev/null bs=150M count=1 2>/dev/null";
    scene
        .sh(&format!("podman run --rm --network container:$N busybox sh -c '{visit}'"))
        .prints("served");
}

#[test]
fn a_pods_memory_limit_kills_the_process_that_breaks_it_and_no_other() {
    let scene = Scene::after("podman pod create --name $N --memory 400m");
    scene.sh("podman run --rm --pod $N busybox sh -c 'dd if=/dev/zero of=/dev/null bs=450M count=1; echo $?'").prints("137");
}
