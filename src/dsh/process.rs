//! One run of `dsh --profile web`, tied to the life of the relay.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use futures_util::stream::{self, LocalBoxStream, StreamExt};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tokio::time::timeout;
use tracing::{info, warn};

use super::agent_patch::{self, PLACEHOLDER_KEY};
use super::output::Output;
use crate::config::{Agent, Frozen};
use crate::ids::AgentId;
use crate::secret::Secret;

const START_TIMEOUT: Duration = Duration::from_secs(120);
/// How long dsh holds up its start for an MCP server that does not answer. Then it names the server.
const MCP_TIMEOUT: Duration = Duration::from_secs(130);
/// dsh is silent meanwhile, so after this long the log says what it may be waiting for.
const SLOW_START: Duration = Duration::from_secs(30);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Becomes dsh, leaving behind a watcher in dsh's process group. The watcher's input is a pipe from
/// the relay, which the kernel closes however the relay dies. It then gives dsh two seconds to
/// write out its log, and ends the whole group. dsh's two outputs are joined, so that its warnings
/// are read before its URL.
const TETHER: &str = r#"exec 3<&0
(trap '' TERM; read -r _ <&3; kill -TERM 0; sleep 2; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" </dev/null 3<&- 2>&1"#;

#[derive(Clone, Debug)]
pub struct Launch {
    pub agent: AgentId,
    pub program: PathBuf,
    pub home: PathBuf,
    pub environment: Vec<(&'static str, String)>,
    /// A later one wins.
    pub patches: Vec<PathBuf>,
    has_mcp_servers: bool,
}

impl Launch {
    /// Writes the agent's patch into `folder`. Each agent has a home of its own, since dsh saves the
    /// model of every session there as its default.
    pub fn new(
        program: PathBuf,
        agent: &Agent,
        config: &Frozen,
        folder: &Path,
    ) -> io::Result<Self> {
        let home = match agent.id.name() {
            Some(id) => config.data_dir.join("agents").join(id).join("dsh-home"),
            None if config.dsh.home.as_os_str().is_empty() => config.data_dir.join("dsh-home"),
            None => config.dsh.home.clone(),
        };
        let own = agent_patch::write(folder, agent, &config.providers)?;
        let patches = [own].into_iter().chain(agent.patches.clone()).collect();
        let environment = vec![(PLACEHOLDER_KEY.0, PLACEHOLDER_KEY.1.to_owned())];
        let has_mcp_servers = !agent.mcp_servers.is_empty();
        Ok(Self { agent: agent.id.clone(), program, home, environment, patches, has_mcp_servers })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("cannot start dsh: {0}")]
    Spawn(#[from] io::Error),
    #[error("dsh ended ({status}). Its last output:\n{output}")]
    Exited { status: ExitStatus, output: String },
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
    child: Child,
    _tether: Option<ChildStdin>,
    lines: LocalBoxStream<'static, String>,
    output: Output,
    has_mcp_servers: bool,
}

impl Process {
    pub fn spawn(launch: &Launch) -> Result<Self, LaunchError> {
        std::fs::create_dir_all(&launch.home)?;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", TETHER, "dsh"]).arg(&launch.program);
        command.args(["--profile", "web"]);
        for patch in &launch.patches {
            command.arg("--patch").arg(patch);
        }
        command.args(["--no-open", "--port", "0"]);
        for name in own_secrets() {
            command.env_remove(name);
        }
        command.envs(launch.environment.clone()).env("DSH_HOME", &launch.home);
        command.current_dir(&launch.home).process_group(0);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        info!(agent = %launch.agent, pid = child.id(), "started dsh");
        let output = [child.stdout.take().map(lines), child.stderr.take().map(lines)];
        let lines = stream::select_all(output.into_iter().flatten()).boxed_local();
        Ok(Self {
            _tether: child.stdin.take(),
            child,
            lines,
            output: Output::new(launch.agent.clone()),
            has_mcp_servers: launch.has_mcp_servers,
        })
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
        if let Some(pid) = self.child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            let _ = kill_process(pid, Signal::TERM);
        }
        if timeout(STOP_TIMEOUT, self.ended()).await.is_err() {
            let _ = self.child.kill().await;
        }
    }

    async fn next_line(&mut self) -> Result<String, LaunchError> {
        let line = tokio::select! {
            biased;
            Some(line) = self.lines.next() => line,
            status = self.child.wait() => {
                return Err(LaunchError::Exited { status: status?, output: self.output.recent() });
            }
        };
        self.output.take(&line);
        Ok(line)
    }
}

fn lines(pipe: impl AsyncRead + Unpin + 'static) -> LocalBoxStream<'static, String> {
    let mut lines = BufReader::new(pipe).split(b'\n');
    Box::pin(async_stream::stream! {
        while let Ok(Some(line)) = lines.next_segment().await {
            yield String::from_utf8_lossy(&line).into_owned();
        }
    })
}
