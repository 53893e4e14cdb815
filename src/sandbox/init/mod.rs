//! The first process of a sandbox: `dsh-relay sandbox-init`. It starts dsh, serves the control socket, and
//! enforces the limits, also while no relay runs. When it ends, the kernel ends everything else in there.
//!
//! The others cannot take it over. As process 1 it gets no signal from them that it does not handle, and as
//! it is not dumpable they cannot trace it or open its files.

mod disk;
mod limits;
mod sockets;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getpid, getrlimit, kill_process,
    kill_process_group, setrlimit, setsid, wait,
};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

pub use limits::{Limit, Limits};

/// It begins the line with which a sandbox says why it has stopped.
pub const LIMIT_PREFIX: &str = "dsh-relay limit: ";

/// What to run, and how. The sandbox can read it.
#[derive(Serialize, Deserialize)]
pub(super) struct Spec {
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub environment: BTreeMap<String, String>,
    pub folder: PathBuf,
    /// What `disk_bytes` counts.
    pub own_folders: Vec<PathBuf>,
    pub loopback_hosts: Vec<SocketAddr>,
    pub limits: Limits,
}

impl Spec {
    fn read(file: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&std::fs::read(file)?)?)
    }
}

pub async fn run(file: &Path) -> io::Result<ExitCode> {
    // Anywhere else, the kill below would hit all of the user's processes.
    if !getpid().is_init() {
        return Err(io::Error::other("only the relay runs this, inside a sandbox"));
    }
    #[cfg(target_os = "linux")]
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    // Whoever started the relay may have left it files of the host.
    close_fds::set_fds_cloexec_threadsafe(3, &[]);
    let spec = Spec::read(file)?;
    let sockets = sockets::Sockets::open(&spec.loopback_hosts)?;
    let (mut terminate, mut child_ended) =
        (signal(SignalKind::terminate())?, signal(SignalKind::child())?);
    let mut command = Command::new(super::INIT);
    let dsh = Pid::from_child(&command.arg("sandbox-exec").arg(file).stdin(Stdio::null()).spawn()?);

    let supervise = async {
        loop {
            tokio::select! {
                _ = terminate.recv() => drop(kill_process(dsh, Signal::TERM)),
                _ = child_ended.recv() => {}
            }
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                if pid == dsh {
                    let code =
                        status.exit_status().or(status.terminating_signal().map(|it| it + 128));
                    return ExitCode::from(code.and_then(|it| it.try_into().ok()).unwrap_or(1));
                }
            }
        }
    };
    let ended = tokio::select! {
        code = supervise => return Ok(code),
        error = sockets.serve() => Err(error),
        limit = limits::until_exceeded(spec.limits, spec.own_folders) => limit,
    };
    // First, since the others can keep the output full.
    let _ = kill_process_group(Pid::INIT, Signal::KILL);
    println!("\n{LIMIT_PREFIX}{}", ended?.key());
    Ok(ExitCode::FAILURE)
}

/// `dsh-relay sandbox-exec`: becomes dsh. Returns only if it cannot.
pub fn exec(file: &Path) -> io::Error {
    let prepare = || {
        let Spec { program, arguments, environment, folder, limits, .. } = Spec::read(file)?;
        // Away from the relay's terminal, and from the process group that has processes outside.
        setsid()?;
        // The limits are checked at intervals. These bound what can happen in between.
        lower(Resource::Nproc, limits.threads().saturating_mul(2))?;
        lower(Resource::Fsize, limits.disk_bytes)?;
        lower(Resource::Core, 0)?;
        // If the host runs out of memory first, its kernel ends one of these and not the relay.
        let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(environment).current_dir(folder);
        Ok(command)
    };
    prepare().map_or_else(|error| error, |mut command| command.exec())
}

fn lower(resource: Resource, limit: u64) -> io::Result<()> {
    let limit = Some(getrlimit(resource).maximum.map_or(limit, |maximum| maximum.min(limit)));
    Ok(setrlimit(resource, Rlimit { current: limit, maximum: limit })?)
}
