//! What a restart of the host leaves: files, without their processes and cgroups.

use pvisor_blackbox::{Bundle, eventually, on_kvm};

use super::write_settings;

/// `later` runs a script as if the host had restarted since.
const PRELUDE: &str = r#"export PVISOR_CONFIG=$PWD/settings.toml
    later() { unshare --mount bash -euc "mount --bind boot_id /proc/sys/kernel/random/boot_id; $1"; }
"#;

/// It was in a sharing group, and on kvm it had a fork.
fn cut_off() -> Bundle {
    let bundle = Bundle::running("[ -e /note ] && exec cat /note; exec sleep 9999");
    let cgroup = format!("/{}/first", bundle.id);
    let bundle = bundle.with("/linux/cgroupsPath", cgroup);
    let [store, templates] = ["store", "templates"].map(|name| bundle.path(name));
    let places = format!("store_dir = {store:?}\ntemplate_dir = {templates:?}");
    write_settings(&bundle, &format!("{places}\nshared_backing = {}", on_kvm()));
    let fork = if on_kvm() { "rt fork $ID child" } else { "" };
    let script = format!(
        "{PRELUDE} cat /proc/sys/kernel/random/uuid >boot_id
        rt run -d $ID >out 2>&1; rt exec $ID sh -c 'echo acknowledged >/note'; rt offload $ID; {fork}
        kill -KILL $(jq '.monitor.pid, .stand_in.pid' state/*/state.json) 2>/dev/null || :"
    );
    bundle.sh(&script).ok();
    eventually(0, || {
        for cgroup in bundle.cgroups() {
            bundle.sh(&format!("find {cgroup:?} -depth -type d -exec rmdir {{}} +"));
        }
        bundle.cgroups().len()
    });
    bundle
}

#[test]
#[ignore = "long"]
fn the_next_start_clears_away_what_no_record_names_any_more() {
    let bundle = cut_off();
    let left = "find store -mindepth 1 ! -name forks";
    assert_eq!(bundle.sh(left).ok().is_empty(), !on_kvm());
    bundle.sh(&format!("{PRELUDE} rm -r state; later 'rt run $ID'; {left}")).prints("acknowledged");
    bundle.assert_nothing_left_behind();
}

#[test]
#[ignore = "long"]
fn a_record_that_has_survived_harms_no_process_with_its_pid_or_in_its_cgroup() {
    let bundle = cut_off();
    let script = r#"sleep 9999 & other=$!; record=state/$ID/state.json
        cgroup=$(jq -r '.cgroup.dirs | map(select(.controllers | . == [] or . == ["pids"]))[0].path' $record)
        trap 'kill $other; wait; rmdir $cgroup ${cgroup%/*}' EXIT
        mkdir -p $cgroup; echo $other >$cgroup/cgroup.procs
        jq ".stand_in = {pid: $other, started: $(cut -d' ' -f22 /proc/$other/stat)} | .monitor = .stand_in" $record >edited
        mv edited $record
        later 'rt state $ID | jq -r .status; for id in $(rt list -q); do rt delete $id; done'
        cut -d' ' -f3 /proc/$other/stat; find store -mindepth 1 ! -name forks"#;
    bundle.sh(&format!("{PRELUDE}{script}")).prints("stopped\nS");
    bundle.assert_nothing_left_behind();
}

#[test]
fn what_else_is_in_the_stores_directory_stays() {
    let bundle = Bundle::running("true");
    write_settings(&bundle, &format!("store_dir = {:?}", bundle.path("store")));
    let script = "stale=$(cat /proc/sys/kernel/random/uuid)-0123456789abcdef
        mkdir -p store/{group-photos,group-old,forks/{$stale,my-repo,layer-cake}}
        touch store/group-{photos,old}/index store/group-photos/cat.jpg
        rt run $ID; cd store; echo * forks/*";
    let wanted = "forks group-photos forks/layer-cake forks/my-repo";
    bundle.sh(&format!("{PRELUDE}{script}")).prints(wanted);
}
