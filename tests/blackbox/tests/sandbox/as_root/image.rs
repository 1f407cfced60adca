//! `--image`.

use pvisor_blackbox::Registry;

use crate::Project;

with_each_isolation!(an_image_loads_lazily_and_leaves_no_server);

fn an_image_loads_lazily_and_leaves_no_server(isolation: &'static str) {
    let (registry, project) = (
        Registry::default(),
        Project::new(isolation, "sed -i \"1i image_dir = '$T/images'\" $PVISOR_CONFIG"),
    );
    let image = registry.publish_data("estargz", "tools");
    let script = format!(
        "pvisor sandbox --isolation $I --name $S --env S --image {image} sh -c 'touch made /bin/new; cd /; grep /3$ data/sums | sha256sum -c; ls /usr/bin/git || :'
        pvisor review $S; pvisor image ls --json | jq --slurpfile run ../stages/records/* '.[0] | .cached < 0.5 and .digest == $run[0].image_digest'"
    );
    project.sh(&script).prints("data/3: OK\nA  made\ntrue");
    project.eventually("grep -ls $T/stages /proc/[0-9]*/mountinfo; grep -las \"PVISOR_CONFIG=$T\" $(pgrep -f '^pvisor image' | sed 's,.*,/proc/&/environ,') /dev/null", "");
    project.sh(&format!("sb --image {image}-absent true")).fails(125, &["absent"]);
}
