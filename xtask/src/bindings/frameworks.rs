//! PyTorch and CuPy: the real packages that the allocators are held against, and the checks that a
//! bundle takes to a GPU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::workspace;

pub const TORCH: &str = "2.16.0";
pub const CUPY: &str = "cupy-cuda13x==14.2.0";

/// Gets what `tests/cuda/upstream.py` reads, unless it is there. Returns `None` if pip cannot.
pub fn fetch(pip: impl Fn(&str) -> Command) -> Result<Option<PathBuf>> {
    let folder = workspace::target_dir()?.join("python/frameworks");
    let (stamp, versions) = (folder.join("versions"), format!("{TORCH} {CUPY}"));
    if fs::read_to_string(&stamp).is_ok_and(|it| it == versions) {
        return Ok(Some(folder));
    }
    _ = fs::remove_dir_all(&folder);
    let (mut torch, mut cupy) = (pip("download"), pip("install"));
    torch.arg("--dest").arg(&folder);
    torch.arg(format!("torch=={TORCH}"));
    cupy.arg("--target").arg(folder.join("cupy"));
    cupy.args(["--no-compile", CUPY, "cuda-pathfinder"]);
    for mut command in [cupy, torch] {
        command.args(["--no-deps", "--no-cache-dir", "--only-binary", ":all:"]);
        if !command.status()?.success() {
            return Ok(None);
        }
    }
    fs::write(stamp, versions)?;
    Ok(Some(folder))
}

/// Puts the package, built for a `version` of CPython that need not be installed, and its checks
/// into a bundle.
pub fn bundle(folder: &Path, version: &str) -> Result<()> {
    let package = workspace::root().join("bindings/python");
    let target = workspace::target_dir()?.join("python");
    let (tools, wheels) = (target.join("bundle"), target.join("bundle/wheels"));
    let python = || Command::new(tools.join("bin/python"));
    workspace::run(Command::new("python3").args(["-m", "venv"]).arg(&tools))?;
    workspace::run(python().args(["-m", "pip", "install", "--quiet", "maturin>=1.9.4,<2"]))?;

    _ = fs::remove_dir_all(&wheels);
    workspace::run(
        Command::new(tools.join("bin/maturin"))
            .current_dir(&package)
            .env("CARGO_TARGET_DIR", target.join("build"))
            .args(["build", "--release", "--strip", "--locked", "--interpreter"])
            .args([&format!("python{version}"), "--out"])
            .arg(&wheels),
    )?;
    let wheel = fs::read_dir(&wheels)?.next();
    let wheel = wheel.context("no wheel was built")??.path();

    let (site, checks) = (folder.join("python"), folder.join("checks"));
    let mut unpack = python();
    workspace::run(unpack.args(["-m", "zipfile", "-e"]).args([&wheel, &site]))?;
    fs::create_dir_all(&checks)?;
    for entry in fs::read_dir(package.join("checks"))? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            fs::copy(entry.path(), checks.join(entry.file_name()))?;
        }
    }
    Ok(())
}
