//! What a sandbox sees of the host, and what it does not.

use crate::Project;

with_each_isolation!(tools_are_in_and_keys_are_out_unless_named);

fn tools_are_in_and_keys_are_out_unless_named(isolation: &'static str) {
    let project = Project::new(
        isolation,
        r#"cd ~; mkdir -p .ssh .cargo/bin .nvm/versions/node/v1/{bin,lib,etc} elsewhere ../shared ../named
        for file in .ssh/id .cargo/credentials.toml .npmrc .nvm/versions/node/v1/etc/npmrc ../beside ../named/key; do echo secret >$file; done
        echo 'echo from nvm' >.nvm/versions/node/v1/lib/tool; chmod +x .nvm/versions/node/v1/lib/tool
        cp .nvm/versions/node/v1/lib/tool elsewhere/linked; ln -s ../lib/tool ~/elsewhere/linked .nvm/versions/node/v1/bin"#,
    );
    let _sockets = project.spawn(
        r#"exec python3 -c "
import socket, signal
kept = [socket.create_server(path, family=socket.AF_UNIX) for path in ['s', '../home/.nvm/s', '\0$S', '../named.sock']]
signal.pause()""#,
    );
    project.eventually("ls .. | grep sock", "named.sock");
    let out = project.sh(
        r#"export PATH=~/.nvm/versions/node/v1/bin:$PATH:$HOME TOKEN=secret NAMED=given
        sb --env NAMED --env T --env S --mount ../shared:/shared --mount ../named:/named:ro --mount ../named.sock:/n.sock --mount ../named/key:$PWD/new/key '
            tool; linked; cat ~/.nvm/versions/node/v1/etc/npmrc; echo $NAMED; cat /named/key; echo through >/shared/file
            for file in ~/.ssh/id ~/.cargo/credentials.toml ~/.npmrc $T/beside $T/stages /etc/shadow; do
                [ ! -e $file ] || echo sees $file
            done
            for file in /usr/new /etc/new /new ~/.nvm/new /named/new; do ! touch $file 2>/dev/null || echo writes $file; done
            ! grep -sla "TOKEN[=]\|extra[H]eader" /proc/[0-9]*/environ ~/.gitconfig
            python3 -c "
import socket, sys
print(*(socket.socket(socket.AF_UNIX).connect_ex(path.replace(chr(64), chr(0))) == 0 for path in sys.argv[1:]))" s ~/.nvm/s @$S /n.sock'
        cat ../shared/file; pvisor review $S"#,
    );
    out.prints("from nvm\nfrom nvm\ngiven\nsecret\nFalse False False True\nthrough");
}

#[test]
fn a_process_gets_no_new_namespace_privilege_or_way_to_type() {
    let out = Project::new("process", "").sh(
        r#"sb 'grep -E "^(NoNewPrivs|Seccomp):" /proc/self/status | tr -d "\t"; ls /proc | grep -c "^[0-9]"
            for act in "unshare -U true" "mount -t tmpfs t /tmp" "cat /proc/1/environ" "ls /proc/1/root/" \
                "mknod /tmp/null c 1 3" "test -w /proc/sys/kernel/core_pattern"; do
                ! $act &>/dev/null || echo "$act"
            done
            python3 -c "
import errno, fcntl, socket, termios
for act in lambda: fcntl.ioctl(0, termios.TIOCSTI, b\"x\"), lambda: socket.socket(socket.AF_VSOCK):
    try: act()
    except OSError as error: print(errno.errorcode[error.errno])"'"#,
    );
    out.prints("NoNewPrivs:1\nSeccomp:2\n4\nEPERM\nEAFNOSUPPORT");
}

#[test]
fn links_left_in_the_home_lead_no_later_mount_to_the_host() {
    let project = Project::new("process", "mkdir ../outside; sb \"ln -s $T/outside ~/.cargo\"");
    project.sh("mkdir -p ~/.cargo/bin; sb true 2>/dev/null || :; ls -A ../outside").prints("");
}
