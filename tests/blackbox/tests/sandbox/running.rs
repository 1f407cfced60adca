//! The command: its files, its streams, its signals and its terminal.

use crate::Project;

with_each_isolation!(
    writes_stay_in_the_stage_and_the_next_run_goes_on_from_them,
    streams_and_statuses_are_the_commands,
    a_terminal_and_signals_work_as_in_a_shell,
    a_killed_sandbox_ends_and_loses_nothing,
    ports_of_the_hosts_loopback_open_by_name_and_are_published,
);

fn writes_stay_in_the_stage_and_the_next_run_goes_on_from_them(isolation: &'static str) {
    let project = Project::new(
        isolation,
        "mkdir d; echo old >d/a; echo b >b; git init -q; git add .; git commit -qm 1",
    );
    let first = project.sh(
        "cd d; sb --workspace .. 'pwd; stat -c %u a; id -u; echo new >a; rm ../b; echo t >/tmp/t; mv /tmp/t c
            touch /tmp/gone; echo h >~/h; git commit -qam 2; git log -1 --format=%an'",
    );
    first.prints(project.sh("echo $PWD/d; id -u; id -u; echo A User").ok());
    assert!(first.stderr.contains("pvisor review"), "{first:#?}");
    project.sh("cat d/a b; ls d; git log --format=%s; ls ~").prints("old\nb\na\n1");
    project
        .sh("echo later >e; sb 'cat d/a d/c ~/h e; ls; test ! -e /tmp/gone'")
        .prints("new\nt\nh\nlater\nd\ne");
    project
        .sh("pvisor apply $S >/dev/null; git log --format=%s; git status --short")
        .prints("2\n1\n?? d/c\n?? e");
    project
        .sh("pvisor drop $S; ls -A ../stages/stages; pvisor list -q | grep -x $S || :")
        .prints("");
}

fn streams_and_statuses_are_the_commands(isolation: &'static str) {
    let project = Project::new(isolation, "");
    let out = project.sh(
        "umask 027; echo in | sb 'cat; umask; echo e >/dev/stderr; sleep 1000 & exit 7' 2>../err",
    );
    out.exits(7, "in\n0027");
    project.sh("cat ../err").prints("e");
    project.sh("pvisor sandbox --isolation $I -- no-such-tool").fails(127, &["no-such-tool"]);
    project.sh("pvisor review --json | jq length").prints("1");
}

fn a_terminal_and_signals_work_as_in_a_shell(isolation: &'static str) {
    Project::new(isolation, "").sh("python3 $HERE/terminal.py").prints("done");
}

fn a_killed_sandbox_ends_and_loses_nothing(isolation: &'static str) {
    let project = Project::new(isolation, "");
    let running = project.spawn(
        "exec pvisor sandbox --isolation $I --name $S sh -c \"echo kept >a; echo up; exec tail -f /dev/null $S.x\" &>../out",
    );
    project.eventually("head -1 ../out", "up");
    for verb in ["review", "apply", "drop"] {
        project.sh(&format!("pvisor {verb} $S")).fails(1, &["in use"]);
    }
    project.sh("sb true").fails(125, &["in use"]);
    drop(running);
    project.eventually("grep -la \"$S[.]x\" /proc/[0-9]*/cmdline", "");
    project.sh("pvisor review $S; jq .exit_status ../stages/records/*").prints("A  a\nnull");
    project
        .sh("pvisor drop $S; ls -A ../stages/stages; pvisor list -q | grep -x $S || :")
        .prints("");
}

fn ports_of_the_hosts_loopback_open_by_name_and_are_published(isolation: &'static str) {
    let project = Project::new(isolation, "cp $HERE/peer.py .");
    let _servers = project.spawn("exec python3 peer.py serve 127.0.0.1 127.0.0.1 >../ports");
    project.eventually("wc -w <../ports", "2");
    let out = project.sh(
        "read -r open closed <../ports; public=$(python3 peer.py free-port)
        { await \"python3 peer.py tcp,127.0.0.1,$public | grep -x ok\"; } |
            sb --allow localhost:$open --publish $public:8080 \"
                python3 peer.py {tcp,udp},127.0.0.1,$open bulk,localhost,$open {tcp,udp},127.0.0.1,$closed
                python3 peer.py serve-at 127.0.0.1 8080 >/dev/null & cat\" 2>../err
        grep -c \"pvisor allow $S localhost:$closed\" ../err",
    );
    out.prints("ok\nok\nok\nrefused\nrefused\n1");
}

#[test]
fn a_bad_request_is_refused_with_its_remedy_and_leaves_no_stage() {
    let project = Project::new("process", "mkdir ../other; sb true");
    for (options, code, words) in [
        ("--allow https://a.test", 1, "HOST[:PORT]"),
        ("--allow localhost", 125, "localhost:8080"),
        ("--env NO_SUCH_VARIABLE", 125, "export it"),
        ("--mount /no/such:/x", 1, "/no/such"),
        ("--mount .:relative", 1, "absolute"),
        ("--mount .:/usr/new", 125, "/usr/new"),
        ("--publish 80", 1, "8080:80"),
        ("--workspace /no/such", 125, "/no/such"),
        ("--workspace ~", 125, "your home"),
        ("--workspace ../stages", 125, "stage_dir"),
        ("--name ../x", 1, "invalid"),
        ("--name $S --workspace ../other", 125, "another name"),
    ] {
        project
            .sh(&format!("pvisor sandbox --isolation process {options} true"))
            .fails(code, &[words]);
    }
    project.sh("ls ../stages/stages | wc -l").prints("1");
    for verb in ["review", "apply", "drop"] {
        project.sh(&format!("pvisor {verb} nothing")).fails(1, &["no stage", "pvisor review"]);
    }
    project.sh("pvisor allow $S a.test").fails(1, &["not running"]);
}
