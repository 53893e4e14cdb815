//! One run of `dsh --profile web`, from its start or its adoption.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::io::{AsyncBufReadExt, BufReader, Split};
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tracing::{info, warn};

use super::launch::Launch;
use super::output::Output;
use super::tether::{self, Pipes, Tether};
use crate::ids::AgentId;
use crate::secret::Secret;

const START_TIMEOUT: Duration = Duration::from_secs(120);
/// How long dsh holds up its start for an MCP server that does not answer. Then it names the server.
const MCP_TIMEOUT: Duration = Duration::from_secs(130);
/// dsh is silent meanwhile, so after this long the log says what it may be waiting for.
const SLOW_START: Duration = Duration::from_secs(30);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("cannot start dsh: {0}")]
    Spawn(#[from] io::Error),
    #[error("dsh ended ({status}). Its last output:\n{output}")]
    Exited { status: String, output: String },
    #[error("dsh printed no URL within {waited:?}. Its last output:\n{output}")]
    Silent { waited: Duration, output: String },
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
    lines: Split<BufReader<Receiver>>,
    output: Output,
    has_mcp_servers: bool,
}

impl Process {
    /// `folder` gets its patches and, if it `may_linger`, the pipes by which it can be adopted.
    pub async fn spawn(launch: &Launch, folder: &Path, may_linger: bool) -> io::Result<Self> {
        std::fs::create_dir_all(&launch.home)?;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", tether::SCRIPT, "dsh"]).arg(&launch.program);
        command.args(["--profile", "web"]);
        for patch in launch.write_patches(folder)? {
            command.arg("--patch").arg(patch);
        }
        command.args(["--no-open", "--port", "0"]);
        for name in own_secrets() {
            command.env_remove(name);
        }
        command.envs(launch.environment.clone()).env("DSH_HOME", &launch.home);
        command.current_dir(&launch.home).process_group(0);
        let (pipes, stdin, stdout) =
            if may_linger { Pipes::named(folder).await? } else { Pipes::new()? };
        let child = command.stdin(stdin).stdout(stdout).stderr(Stdio::null()).spawn()?;
        let (agent, pid) = (launch.agent.id.clone(), child.id().unwrap_or_default());
        info!(%agent, pid, "started dsh");
        let has_mcp_servers = !launch.agent.mcp_servers.is_empty();
        Ok(Self { child: Some(child), has_mcp_servers, ..Self::of(agent, pid, pipes)? })
    }

    /// Fails unless it still lingers. While it does, its watcher keeps `pid` from being used again.
    pub fn adopt(agent: AgentId, pid: u32, folder: &Path) -> io::Result<Self> {
        Self::of(agent, pid, Pipes::open(folder)?)
    }

    fn of(agent: AgentId, pid: u32, Pipes { tether, output }: Pipes) -> io::Result<Self> {
        let pid = i32::try_from(pid).ok().filter(|pid| *pid > 1).and_then(Pid::from_raw);
        Ok(Self {
            pid: pid.ok_or(io::ErrorKind::InvalidData)?,
            child: None,
            tether,
            lines: BufReader::new(output).split(b'\n'),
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
            let _ = kill_process(self.pid, Signal::TERM);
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

    /// Also has the watcher end what is left of the process group, without lingering.
    async fn may_signal(&mut self) -> bool {
        let is_watched = self.set_linger(Duration::ZERO).await.is_ok();
        self.child.as_ref().map_or(is_watched, |child| child.id().is_some())
    }

    async fn next_line(&mut self) -> Result<String, LaunchError> {
        let exited = async { Some(self.child.as_mut()?.wait().await) };
        let status = tokio::select! {
            biased;
            Ok(Some(line)) = self.lines.next_segment() => {
                let line = String::from_utf8_lossy(&line).into_owned();
                self.output.take(&line);
                return Ok(line);
            }
            Some(status) = exited => status?.to_string(),
            else => "its output has closed".to_owned(),
        };
        Err(LaunchError::Exited { status, output: self.output.recent() })
    }
}
