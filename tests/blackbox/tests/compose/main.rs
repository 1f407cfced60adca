//! A Compose project. Run under `tests/engines --docker --image debian`, with `docker-compose`.

use pvisor_blackbox::Scene;

#[test]
fn a_web_service_counts_in_redis_and_the_count_outlives_the_containers() {
    let project = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/compose/project");
    let scene = Scene::after(&format!("cp -r '{project}'/. .; docker-compose up -d"));
    let visit = "busybox wget -Y off -qO- http://127.0.0.1:8080/cgi-bin/visit";
    scene.eventually(visit, "visit 1");
    scene.sh(visit).prints("visit 2");
    scene.sh("docker-compose down >&2; docker-compose up -d >&2").ok();
    scene.eventually(visit, "visit 3");
    scene.sh("docker-compose down --volumes").ok();
}
