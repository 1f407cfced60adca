use std::io::Read;
use std::process::Stdio;

use pvisor_blackbox::Bundle;

#[test]
fn every_byte_written_before_exit_reaches_its_own_stream() {
    let bundle = Bundle::running("seq 200000; seq 50000 >&2; exit 7");
    let lines = |count| (1..=count).map(|n| format!("{n}\n")).collect::<String>();
    let out = bundle.run();
    assert!(out.stdout == lines(200_000), "stdout has {} bytes", out.stdout.len());
    assert!(out.stderr == lines(50_000), "stderr has {} bytes", out.stderr.len());
    assert_eq!(out.code, Some(7));
    bundle.assert_nothing_left_behind();
}

#[test]
fn binary_input_comes_back_unchanged_up_to_its_end() {
    let script = "head -c 3000000 /dev/urandom >in; rt run $ID <in | cmp - in && echo same";
    Bundle::running("cat").sh(script).prints("same");
}

#[test]
fn stdout_and_stderr_keep_their_order_on_one_pipe() {
    let bundle = Bundle::running("for n in $(seq 1 2 999); do echo $n; echo $((n + 1)) >&2; done");
    bundle.sh("rt run --detach $ID 2>&1 | cmp - <(seq 1000) && echo ordered").prints("ordered");
}

#[test]
fn a_slow_reader_holds_the_writer_back_and_loses_nothing() {
    let bundle = Bundle::running("echo started >&2; head -c 20000000 /dev/zero; touch /done");
    let mut run = bundle
        .command(&["run", "ID"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    run.stderr.as_mut().unwrap().read_exact(&mut [0; 8]).unwrap();
    bundle.exec("sleep 2; test -e /done").exits(1, "");
    assert_eq!(
        std::io::copy(run.stdout.as_mut().unwrap(), &mut std::io::sink()).unwrap(),
        20_000_000
    );
    assert!(run.wait().unwrap().success());
}

#[test]
fn a_reader_that_leaves_ends_the_writer_and_a_stalled_one_does_not_stop_a_kill() {
    let bundle = Bundle::running("yes; echo $? >/status; exec yes >&2");
    bundle.sh("mkfifo stalled; exec 3<>stalled; sleep 200 <&3 >/dev/null 2>&1 & echo $! >holder; rt run -d $ID 2>stalled | head -n1").prints("y");
    pvisor_blackbox::eventually("141\n", || bundle.read("rootfs/status"));
    bundle.call(&["kill", "ID", "KILL"]).ok();
    bundle.await_status("stopped");
    bundle.sh("kill $(<holder)").ok();
}

#[test]
fn preserved_descriptors_carry_input_and_output() {
    let bundle = Bundle::running("tr a-z A-Z <&3 >&4");
    bundle
        .sh("echo word >in; rt run --preserve-fds 2 $ID 3<in 4>result; cat result")
        .prints("WORD");
}

#[test]
fn a_foreground_terminal_has_the_callers_size() {
    // runc sets the size only after the process has started.
    let script = "until stty size 2>&1 | grep '^31 97'; do sleep 0.1; done; \
                  tty; stat -c %u:%g /dev/console";
    let bundle = Bundle::running(script).with("/process/terminal", true);
    let script =
        "mkfifo keys; SHELL=$BASH script -qec 'stty rows 31 cols 97; rt run $ID' /dev/null <>keys";
    assert_eq!(bundle.sh(script).ok(), "31 97\r\n/dev/pts/0\r\n0:5\r");
}
