//! One run of `dsh --profile web`, from its start or its adoption.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tracing::{info, warn};

use super::launch::Launch;
use super::output::Output;
use super::profile;
use super::tether::{self, Pipes, Tether};
use crate::ids::AgentId;
use crate::sandbox::control::Control;
use crate::sandbox::init::Limit;
use crate::sandbox::loopback;
use crate::secret::Secret;

const START_TIMEOUT: Duration = Duration::from_secs(120);
/// How long dsh holds up its start for an MCP server that does not answer. Then it names the server.
const MCP_TIMEOUT: Duration = Duration::from_secs(130);
/// dsh is silent meanwhile, so after this long the log says what it may be waiting for.
const SLOW_START: Duration = Duration::from_secs(30);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// A longer line is read as several.
const LINE_BYTES: usize = 64 << 10;
/// So that a sandbox prints at most 64 lines a second for long. Any of them may be logged.
const LINE_COST: usize = LINE_BYTES;

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("cannot start dsh: {0}")]
    Spawn(#[from] io::Error),
    #[error("dsh ended ({status}). Its last output:\n{output}")]
    Exited { status: String, output: String },
    #[error("dsh printed no URL within {waited:?}. Its last output:\n{output}")]
    Silent { waited: Duration, output: String },
    #[error(transparent)]
    Limit(Limit),
}

/// The variables that hold the relay's own secrets. An agent can print its environment.
pub fn own_secrets() -> impl Iterator<Item = OsString> {
    std::env::vars_os().map(|(name, _)| name).filter(|name| is_own_secret(&name.to_string_lossy()))
}

pub fn is_own_secret(variable: &str) -> bool {
    variable.starts_with("DSH_RELAY_") || variable.starts_with("LANGFUSE_")
}

pub struct Process {
    pid: Pid,
    /// `None` for one that an earlier relay started.
    child: Option<Child>,
    tether: Tether,
    lines: BufReader<Receiver>,
    /// As much of the next as has been read.
    line: Vec<u8>,
    /// For one in a sandbox.
    pub control: Option<Arc<Control>>,
    output: Output,
    has_mcp_servers: bool,
}

impl Process {
    /// `folder` gets its patches and, if it `may_linger`, the pipes by which it can be adopted.
    pub async fn spawn(launch: &Launch, folder: &Path, may_linger: bool) -> io::Result<Self> {
        // A new home has no profile, and dsh itself says what is wrong with any other.
        let _ = profile::remove_empty_files(&launch.home);
        let mut command = Command::new("/bin/sh");
        let control =
            launch.sandbox.as_ref().map(|_| Control::open(folder).map(Arc::new)).transpose()?;
        if let Some(control) = &control {
            command.args(["-c", &[tether::IGNORE_TERM, tether::SCRIPT].concat()]);
            command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
            command.current_dir("/").stderr(control.bind()?);
        } else {
            std::fs::create_dir_all(&launch.home)?;
            for name in own_secrets().chain(launch.withheld.iter().map(Into::into)) {
                command.env_remove(name);
            }
            command.args(["-c", tether::SCRIPT]).envs(launch.environment.clone());
            command.env("DSH_HOME", &launch.home).current_dir(&launch.home);
            command.stderr(std::fs::File::open("/dev/null")?);
        }
        command.arg("dsh").args(launch.command(folder)?).process_group(0);
        let (pipes, stdin, stdout) =
            if may_linger { Pipes::named(folder).await? } else { Pipes::new()? };
        let child = command.stdin(stdin).stdout(stdout).spawn()?;
        let (agent, pid) = (launch.agent.id.clone(), child.id().unwrap_or_default());
        info!(agent = agent.name().map(display), pid, "started dsh");
        if let Err(error) = loopback::mark(pid) {
            warn!(%agent, %error, "cannot mark dsh, so without tokens its commands can call the relay");
        }
        let has_mcp_servers = !launch.agent.mcp_servers.is_empty();
        Ok(Self { child: Some(child), has_mcp_servers, ..Self::of(agent, pid, pipes, control)? })
    }

    /// Fails unless it still lingers. While it does, its watcher keeps `pid` from being used again.
    pub fn adopt(agent: AgentId, pid: u32, folder: &Path, is_sandboxed: bool) -> io::Result<Self> {
        let control = is_sandboxed.then(|| Control::open(folder).map(Arc::new));
        Self::of(agent, pid, Pipes::open(folder)?, control.transpose()?)
    }

    fn of(
        agent: AgentId,
        pid: u32,
        Pipes { tether, output }: Pipes,
        control: Option<Arc<Control>>,
    ) -> io::Result<Self> {
        let pid = i32::try_from(pid).ok().filter(|pid| *pid > 1).and_then(Pid::from_raw);
        Ok(Self {
            pid: pid.ok_or(io::ErrorKind::InvalidData)?,
            child: None,
            tether,
            lines: BufReader::new(output),
            line: Vec::new(),
            control,
            output: Output::new(agent),
            has_mcp_servers: false,
        })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid().cast_unsigned()
    }

    /// Sets how long it runs on once this is dropped, or the relay has died.
    pub async fn set_linger(&mut self, linger: Duration) -> io::Result<()> {
        self.tether.set_linger(linger).await
    }

    /// The sockets on which its sandbox calls out. Without a sandbox there are none.
    pub async fn listeners(&mut self) -> Result<Vec<std::net::TcpListener>, LaunchError> {
        let Some(control) = &self.control else { return Ok(Vec::new()) };
        match control.listeners().await {
            Ok(listeners) => Ok(listeners),
            // Its output says more.
            Err(error) => Err(timeout(STOP_TIMEOUT, self.ended()).await.unwrap_or(error.into())),
        }
    }

    /// Waits for the URL, token included, that dsh prints once it serves.
    pub async fn url(&mut self) -> Result<Secret, LaunchError> {
        if let Ok(announced) = timeout(SLOW_START, self.read_url()).await {
            return announced;
        }
        let mut waited = START_TIMEOUT;
        if self.has_mcp_servers {
            warn!(agent = %self.output.agent, "dsh has not started yet; it waits two minutes for an MCP server that does not answer");
            waited += MCP_TIMEOUT;
        }
        let announced = timeout(waited - SLOW_START, self.read_url()).await;
        announced
            .unwrap_or_else(|_| Err(LaunchError::Silent { waited, output: self.output.recent() }))
    }

    async fn read_url(&mut self) -> Result<Secret, LaunchError> {
        loop {
            let line = self.next_line().await?;
            if let Some(url) = line.strip_prefix("dsh web: ").filter(|url| url.starts_with("http"))
            {
                return Ok(Secret::new(url.split_whitespace().next().unwrap_or(url)));
            }
        }
    }

    /// Waits for the end, reading meanwhile: dsh can crash on a pipe that nobody empties.
    pub async fn ended(&mut self) -> LaunchError {
        loop {
            if let Err(ended) = self.next_line().await {
                return ended;
            }
        }
    }

    /// The plugins and MCP servers that have failed, once dsh has had `wait` more to name any.
    pub async fn problems(&mut self, wait: Duration) -> &[String] {
        let _ = timeout(wait, self.ended()).await;
        &self.output.problems
    }

    pub async fn stop(mut self) {
        if self.may_signal().await {
            let signal = if self.control.is_some() { kill_process_group } else { kill_process };
            let _ = signal(self.pid, Signal::TERM);
            if timeout(STOP_TIMEOUT, self.ended()).await.is_err() {
                self.kill().await;
            }
        }
    }

    pub async fn kill(mut self) {
        if self.may_signal().await {
            let _ = kill_process_group(self.pid, Signal::KILL);
            let _ = timeout(STOP_TIMEOUT, self.ended()).await;
        }
    }

    /// Also has the watcher end what is left of the process group, without lingering. While the watcher lives, the
    /// id is still the group's, which may have a dsh that has outlived its bubblewrap.
    async fn may_signal(&mut self) -> bool {
        let is_watched = self.set_linger(Duration::ZERO).await.is_ok();
        is_watched || self.child.as_ref().is_some_and(|child| child.id().is_some())
    }

    async fn next_line(&mut self) -> Result<String, LaunchError> {
        if let Some(control) = &self.control {
            control.meter.charge(LINE_COST).await;
        }
        let exited = async { Some(self.child.as_mut()?.wait().await) };
        let mut lines = (&mut self.lines).take(LINE_BYTES.saturating_sub(self.line.len()) as u64);
        let status = tokio::select! {
            biased;
            Ok(1..) = lines.read_until(b'\n', &mut self.line) => {
                let line = String::from_utf8_lossy(std::mem::take(&mut self.line).trim_ascii_end()).into_owned();
                self.output.take(&line);
                return Ok(line);
            }
            Some(status) = exited => status?.to_string(),
            else => "its output has closed".to_owned(),
        };
        let exited = LaunchError::Exited { status, output: self.output.recent() };
        Err(self.output.limit.filter(|_| self.control.is_some()).map_or(exited, LaunchError::Limit))
    }
}
