//! Which of the host's files make up its tools. All else stays out, since any file may be a key.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::{Deserialize, Serialize};

pub const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const SYSTEM: &str = "/usr /bin /sbin /lib /lib32 /lib64 /libx32 /nix/store";
const ADD_ONS: &str = "/opt /home/linuxbrew/.linuxbrew";

/// In `/etc`. A final `*` matches any rest.
const SETTINGS: &str = "alternatives bash.bashrc ca-certificates crypto-policies debian_version fonts \
    gai.conf inputrc java* ld.so.* locale.alias localtime magic mime.types os-release perl protocols \
    python* services shells terminfo timezone";
const CERTIFICATES: &str = "/etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf /etc/pki/ca-trust \
    /etc/pki/tls/certs /etc/pki/tls/cert.pem /etc/pki/tls/openssl.cnf";

/// Where installers put programs in a home.
const IN_HOME: &str = ".asdf .bun/bin .bun/install/global .cargo/bin .deno/bin .local/bin .local/lib \
    .local/share/claude/versions .local/share/fnm .local/share/mise .local/share/pipx .local/pipx \
    .local/share/pnpm .local/share/uv/python .local/share/uv/tools .npm-global .nvm .pyenv .rbenv \
    .rustup .sdkman/candidates .volta anaconda3 go/bin miniconda3 miniforge3";

/// Settings that a tool keeps among its programs, and that can hold a token.
const LOGINS: [&str; 4] = ["etc/npmrc", "local/etc/npmrc", ".condarc", "pip.conf"];

/// Each names the directory of a tool, and is passed on.
const ROOTS: [&str; 8] = [
    "CONDA_PREFIX",
    "GOROOT",
    "JAVA_HOME",
    "NVM_DIR",
    "PYENV_ROOT",
    "RBENV_ROOT",
    "RUSTUP_HOME",
    "VIRTUAL_ENV",
];
const CHOICES: [&str; 4] = ["PYENV_VERSION", "RBENV_VERSION", "RUSTUP_TOOLCHAIN", "SHELL"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tool {
    pub path: PathBuf,
    /// Whether only the package manager writes there, so that it has no sockets.
    pub is_system: bool,
}

pub fn variables() -> Vec<(String, String)> {
    let names = ["PATH"].into_iter().chain(ROOTS).chain(CHOICES);
    names.filter_map(|name| Some((name.to_owned(), env::var(name).ok()?))).collect()
}

/// None lies in another, in the workspace, or above one of `private`.
pub fn find(home: &Path, workspace: &Path, private: &[&Path]) -> Vec<Tool> {
    let is_setting = |name: &str| {
        SETTINGS
            .split(' ')
            .any(|it| it.strip_suffix('*').map_or(it == name, |it| name.starts_with(it)))
    };
    let settings = fs::read_dir("/etc").into_iter().flatten().flatten();
    let settings = settings.filter(|it| it.file_name().to_str().is_some_and(is_setting));
    let system = SYSTEM.split(' ').chain(CERTIFICATES.split(' ')).map(PathBuf::from);
    let system = system.chain(settings.map(|entry| entry.path())).filter(|path| path.exists());
    let mut tools: Vec<_> = system.map(|path| Tool { path, is_system: true }).collect();

    let mut others: Vec<_> = ADD_ONS.split(' ').map(PathBuf::from).collect();
    others.extend(IN_HOME.split(' ').map(|dir| home.join(dir)));
    others.extend(ROOTS.into_iter().filter_map(env::var_os).map(PathBuf::from));
    for dir in env::split_paths(&env::var_os("PATH").unwrap_or_default()) {
        // A prefix such as Node's or a virtual environment's has the rest of its programs beside them.
        let prefix = dir.parent().filter(|prefix| dir.ends_with("bin") && *prefix != home);
        let beside = ["lib", "lib64", "libexec", "pyvenv.cfg"];
        others.extend(prefix.into_iter().flat_map(|prefix| beside.map(|name| prefix.join(name))));
        if dir.starts_with(home) && !dir.starts_with(workspace) {
            others.extend(linked_programs(&dir));
        }
        others.push(dir);
    }
    // Where a link in the workspace leads is not the user's choice.
    others.retain(|path| path.is_absolute() && !path.starts_with(workspace) && path.exists());
    let real: Vec<_> = others.iter().flat_map(fs::canonicalize).collect();
    others.extend(real);
    others.sort();
    let private: Vec<_> = private.iter().chain([&home]).flat_map(fs::canonicalize).collect();
    for path in others {
        if tools.iter().any(|tool| path.starts_with(&tool.path)) {
            continue;
        }
        let Ok(real) = fs::canonicalize(&path) else { continue };
        let is_shared =
            ["/etc", "/run", "/tmp", "/var", "/var/tmp"].iter().any(|it| real == Path::new(it))
                || ["/dev", "/proc", "/sys"].iter().any(|it| real.starts_with(it));
        let holds_private = private.iter().any(|dir| dir.starts_with(&real));
        if !is_shared && !holds_private && !real.starts_with(workspace) {
            tools.push(Tool { path, is_system: false });
        }
    }
    tools
}

fn linked_programs(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())).filter_map(
        |link| {
            let target = link.path().with_file_name(fs::read_link(link.path()).ok()?);
            let status =
                fs::metadata(&target).ok().filter(|it| it.is_file() && it.mode() & 0o100 != 0);
            status.and(Some(fs::canonicalize(target.parent()?).ok()?.join(target.file_name()?)))
        },
    )
}

/// The files among the tools that have to be hidden.
pub fn logins(tools: &[Tool]) -> Vec<PathBuf> {
    let dirs = tools.iter().filter(|it| !it.is_system || it.path == Path::new("/usr"));
    let mut prefixes: Vec<_> = dirs.map(|tool| tool.path.clone()).collect();
    let versions =
        prefixes.iter().flat_map(|dir| fs::read_dir(dir.join("versions/node"))).flatten();
    prefixes.extend(versions.flatten().map(|entry| entry.path()).collect::<Vec<_>>());
    let files = prefixes.iter().flat_map(|prefix| LOGINS.map(|file| prefix.join(file)));
    files.filter(|file| fs::symlink_metadata(file).is_ok_and(|it| it.is_file())).collect()
}
