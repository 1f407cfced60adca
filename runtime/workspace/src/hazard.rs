//! The changes that get code run on the host by merely using the directory.

use crate::{Name, Version};

/// What git keeps that is only ever data. A final `*` matches any rest.
const GIT_DATA: &str = "objects/pack/* objects/info/packs objects/info/commit-graph* refs/* logs/* reftable/* rr-cache/* lfs/objects/* index \
    sharedindex.* head orig_head fetch_head merge_* squash_msg auto_merge cherry_pick_head revert_head \
    commit_editmsg packed-refs shallow description info/exclude info/refs gc.log gc.pid";

/// Each pattern may begin at any directory.
const KNOWN: [(&str, &str); 7] = [
    (
        "git or a hook manager acts on it",
        ".gitattributes .gitmodules .githooks/* .husky/* .pre-commit-config.yaml lefthook.yml .lefthook.yml",
    ),
    ("a shell may load it on entering the directory", ".envrc .mise.toml mise.toml .tool-versions"),
    (
        "an editor may run what it names",
        ".vscode/* .idea/* .zed/* .devcontainer/* .dir-locals.el .exrc .nvim.lua",
    ),
    ("a coding agent may run what it names", ".claude/* .codex/* .cursor/* .gemini/* .mcp.json"),
    ("CI runs it", ".github/workflows/* .gitlab-ci.yml"),
    (
        "it takes the place of a tool",
        "node_modules/.bin/* .venv/bin/* venv/bin/* .cargo/config* rust-toolchain* .npmrc .yarnrc* sitecustomize.py",
    ),
    (
        "installing, building or testing runs it",
        "package.json makefile gnumakefile justfile build.rs setup.py conftest.py gradlew mvnw",
    ),
];

fn matches(patterns: &str, path: &[u8]) -> bool {
    patterns.split(' ').any(|pattern| match pattern.strip_suffix('*') {
        Some(start) => path.starts_with(start.as_bytes()),
        None => path == pattern.as_bytes(),
    })
}

pub fn of(name: &Name, after: &Version) -> Option<&'static str> {
    let path = name.0.to_ascii_lowercase();
    if let Some(git) = name.git_dir() {
        return in_git(path.get(git.0.len() + 1..).unwrap_or_default(), after);
    }
    match after {
        Version::Absent | Version::Directory { .. } => return None,
        Version::Symlink { target } if leaves(name, target) => {
            return Some("it may lead out of the workspace");
        }
        _ if name.last() == b"HEAD" => return Some("git may take its directory for a repository"),
        _ if path.ends_with(b".pth") => return Some("Python runs it at every start"),
        _ => {}
    }
    let is_installed = name.parts().any(|part| part == b"node_modules");
    if is_installed && name.parent().last() != b".bin" {
        return None;
    }
    // A link in the place of a directory stands for all that is in it.
    let as_dir =
        matches!(after, Version::Symlink { .. }).then(|| [&path, &b"/config"[..]].concat());
    let starts = || (0..path.len()).filter(|&at| at == 0 || path[at - 1] == b'/');
    let is_hit = |patterns| {
        as_dir.iter().chain([&path]).any(|path| starts().any(|at| matches(patterns, &path[at..])))
    };
    KNOWN.iter().find(|(_, patterns)| is_hit(patterns)).map(|(hazard, _)| *hazard)
}

fn in_git(path: &[u8], after: &Version) -> Option<&'static str> {
    let is_object = |name: &[u8]| name.iter().all(|byte| byte.is_ascii_hexdigit() || *byte == b'/');
    match after {
        Version::Absent | Version::Directory { .. } => None,
        Version::Symlink { .. } => Some("git follows it to other settings or hooks"),
        _ if path.starts_with(b"hooks/") => {
            (!path.ends_with(b".sample")).then_some("git runs this hook")
        }
        _ if matches("config*", path) => Some("git runs commands that its settings name"),
        _ if matches(GIT_DATA, path) || path.strip_prefix(b"objects/").is_some_and(is_object) => {
            None
        }
        _ => Some("it can lead git to other settings or commands"),
    }
}

/// A `..` after a name counts too, since that name may be another link.
fn leaves(link: &Name, target: &Name) -> bool {
    let climbs = target.parts().take_while(|part| *part == b"..").count();
    target.0.starts_with(b"/")
        || climbs >= link.parts().count()
        || target.parts().skip(climbs).any(|part| part == b"..")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_runs_unasked_is_pointed_out_and_data_is_not() {
        let file = Version::File { mode: 0o644, digest: String::new() };
        let is_hazard = |path: &str, after: &Version| of(&Name(path.into()), after).is_some();
        for path in ".git/hooks/pre-commit .git/config a/.GIT/config .git .git/objects/x.py .git/commondir a/.envrc \
            .git/modules/m/config .git/rebase-merge/git-rebase-todo .vscode/tasks.json Makefile bare/HEAD"
            .split(' ')
        {
            assert!(is_hazard(path, &file), "{path}");
        }
        for path in ".git/index .git/objects/ab/cd .git/HEAD .git/hooks/update.sample src/config \
            my.envrc node_modules/a/package.json"
            .split(' ')
        {
            assert!(!is_hazard(path, &file), "{path}");
        }
        let link = |target: &str| Version::Symlink { target: Name(target.into()) };
        for (path, target) in [("a", "/etc"), ("a/b", "../../c"), ("a", "b/../c"), (".vscode", "x")]
        {
            assert!(is_hazard(path, &link(target)), "{path}");
        }
        assert!(!is_hazard("a/b", &link("../c")));
    }
}
