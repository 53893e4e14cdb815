//! Finds a supported dsh, or installs the pinned one.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tracing::{info, warn};

use super::SUPPORTED_VERSION;
use super::process::own_secrets;
use crate::config;

const WHEEL: &str = "deepseek-harness-runtime-bin==0.2.1rc2";

#[derive(Debug, thiserror::Error)]
pub enum InstallError {
    #[error("cannot run dsh.command {}: {source}", program.display())]
    Command { program: PathBuf, source: io::Error },
    #[error(
        "dsh {SUPPORTED_VERSION} is not on PATH and dsh.install is false; \
         run `pip install {WHEEL}`, or set dsh.command or dsh.url"
    )]
    Disabled,
    #[error(
        "installing dsh needs python3, version 3.10 or later, with its venv module \
         (Debian and Ubuntu: `apt install python3-venv`; macOS: `brew install python`): {0}"
    )]
    Python(String),
    #[error("pip could not install {WHEEL}; its output above says why")]
    Pip,
    #[error("cannot install dsh into {}: {source}", folder.display())]
    Io { folder: PathBuf, source: io::Error },
}

/// The program to launch. `runtime` is the folder that an installation goes into.
pub fn locate(settings: &config::Dsh, runtime: &Path) -> Result<PathBuf, InstallError> {
    let program = settings.command.clone();
    if !program.as_os_str().is_empty() {
        let found = version_of(&program, runtime)
            .map_err(|source| InstallError::Command { program: program.clone(), source })?;
        if found != SUPPORTED_VERSION {
            warn!(found, supported = SUPPORTED_VERSION, "dsh.command is not the supported version");
        }
        return Ok(program);
    }
    // The relay's wheel installs one beside it, in a folder that need not be on PATH.
    let beside = std::env::current_exe().ok().map(|relay| relay.with_file_name("dsh"));
    let candidates = [("on PATH", Some("dsh".into())), ("beside the relay", beside)];
    for (place, program) in candidates.into_iter().filter_map(|(place, it)| Some((place, it?))) {
        match version_of(&program, runtime) {
            Ok(found) if found == SUPPORTED_VERSION => return Ok(program),
            Ok(found) => {
                info!(found, supported = SUPPORTED_VERSION, "passing over the dsh {place}")
            }
            Err(_) => {}
        }
    }
    let folder = runtime.join(format!("dsh-{SUPPORTED_VERSION}"));
    if !folder.join("complete").exists() {
        if !settings.install {
            return Err(InstallError::Disabled);
        }
        install(runtime, &folder)?;
    }
    Ok(folder.join("bin/dsh"))
}

fn version_of(program: &Path, home: &Path) -> io::Result<String> {
    let output = command(program).arg("--version").env("DSH_HOME", home).output()?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn install(runtime: &Path, folder: &Path) -> Result<(), InstallError> {
    let failed = |source| InstallError::Io { folder: folder.to_owned(), source };
    // A demo and a real relay share the installation and may start together.
    fs::create_dir_all(runtime).map_err(failed)?;
    let lock = File::create(runtime.join("install.lock")).map_err(failed)?;
    lock.lock().map_err(failed)?;
    if folder.join("complete").exists() {
        return Ok(());
    }
    info!(into = %folder.display(), "installing dsh {SUPPORTED_VERSION}, a download of 95 MB, once");
    check_python()?;
    python(&["-m".as_ref(), "venv".as_ref(), "--clear".as_ref(), folder.as_os_str()])?;
    // Stdout is kept for the line that scripts wait for, so pip's progress goes to stderr.
    let mut pip = command(folder.join("bin/python"));
    pip.args([
        "-I",
        "-m",
        "pip",
        "install",
        "--disable-pip-version-check",
        "--only-binary=:all:",
        WHEEL,
    ]);
    if !pip.stdout(io::stderr()).status().map_err(failed)?.success() {
        return Err(InstallError::Pip);
    }
    fs::write(folder.join("complete"), WHEEL).map_err(failed)
}

pub fn check_python() -> Result<(), InstallError> {
    let check = "import sys, ensurepip, venv\n\
        if sys.version_info < (3, 10): sys.exit('found Python ' + sys.version.split()[0])";
    python(&["-c".as_ref(), check.as_ref()])
}

fn python(arguments: &[&OsStr]) -> Result<(), InstallError> {
    let ran = command("python3").arg("-I").args(arguments).output();
    let ran = ran.map_err(|error| InstallError::Python(error.to_string()))?;
    let said = String::from_utf8_lossy(&ran.stderr);
    let reason = said.lines().last().unwrap_or("it failed");
    if ran.status.success() { Ok(()) } else { Err(InstallError::Python(reason.to_owned())) }
}

fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for name in own_secrets() {
        command.env_remove(name);
    }
    command.stdin(Stdio::null());
    command
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_wheel_and_the_image_install_the_supported_dsh() {
        for file in [include_str!("../../pyproject.toml"), include_str!("../../Dockerfile")] {
            assert!(file.contains(super::WHEEL));
        }
    }
}
