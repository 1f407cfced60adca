//! Builds guest-init as a static executable, and gathers the kernel's recipe, for embedding.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const GUEST_TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    let variable = |name| PathBuf::from(env::var_os(name).expect("cargo sets it"));
    let workspace = variable("CARGO_MANIFEST_DIR").join("../..");
    let out = variable("OUT_DIR");
    for input in ["guest-init", "runtime/protocol", "kernel-config", "Cargo.lock", "Cargo.toml"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. Every profile embeds the same guest-init.
    let target_dir = out.ancestors().nth(4).expect("OUT_DIR is that deep").join("guest");
    fs::copy(build_guest_init(&workspace, &target_dir), out.join("guest-init"))
        .expect("copy guest-init");
    fs::write(out.join("recipe.rs"), recipe(&workspace.join("kernel-config")))
        .expect("write the recipe");
}

fn build_guest_init(workspace: &Path, target_dir: &Path) -> PathBuf {
    let status = Command::new(env::var_os("CARGO").expect("cargo sets it"))
        .current_dir(workspace)
        .args(["build", "--package", "pvisor-guest-init", "--profile", "guest"])
        // With a target named, the flags below do not reach build scripts and macros.
        .args(["--target", GUEST_TARGET, "--target-dir"])
        .arg(target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_BUILD_BUILD_DIR")
        .status()
        .expect("run cargo");
    assert!(status.success(), "guest-init did not build");
    target_dir.join(GUEST_TARGET).join("guest/pvisor-guest-init")
}

/// An expression that lists the build script, the fragments and the patches with their contents.
fn recipe(dir: &Path) -> String {
    let mut files = vec![dir.join("build")];
    for part in ["fragments", "patches"] {
        files.extend(
            fs::read_dir(dir.join(part)).into_iter().flatten().flatten().map(|entry| entry.path()),
        );
    }
    files.sort();
    let entry = |path: &PathBuf| {
        format!("({:?}, include_str!({path:?})),", path.strip_prefix(dir).expect("it is below"))
    };
    format!("&[{}]", files.iter().map(entry).collect::<String>())
}
