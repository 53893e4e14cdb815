//! One run of `dsh --profile web`, tied to the life of the relay.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::stream::{self, LocalBoxStream, StreamExt};
use regex::Regex;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tracing::{debug, info};

use crate::config::Frozen;
use crate::secret::Secret;
use crate::text::excerpt;

const START_TIMEOUT: Duration = Duration::from_secs(120);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const KEPT_LINES: usize = 12;

/// Becomes dsh, leaving behind a watcher in dsh's process group. The watcher's input is a pipe from
/// the relay, which the kernel closes however the relay dies. It then gives dsh two seconds to
/// write out its log, and ends the whole group.
const TETHER: &str = r#"exec 3<&0
(trap '' TERM; read -r _ <&3; kill -TERM 0; sleep 2; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" </dev/null 3<&-"#;

#[derive(Clone, Debug)]
pub struct Launch {
    pub program: PathBuf,
    pub home: PathBuf,
    pub environment: Vec<(&'static str, String)>,
    pub patch: Option<PathBuf>,
}

impl Launch {
    pub fn new(program: PathBuf, config: &Frozen) -> Self {
        let home = Some(config.dsh.home.clone()).filter(|home| !home.as_os_str().is_empty());
        let home = home.unwrap_or_else(|| config.data_dir.join("dsh-home"));
        Self { program, home, environment: Vec::new(), patch: None }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("cannot start dsh: {0}")]
    Spawn(#[from] io::Error),
    #[error("dsh ended ({status}). Its last output:\n{output}")]
    Exited { status: ExitStatus, output: String },
    #[error("dsh printed no URL within {START_TIMEOUT:?}. Its last output:\n{0}")]
    Silent(String),
}

/// The variables that hold the relay's own secrets. An agent can print its environment.
pub fn own_secrets() -> impl Iterator<Item = OsString> {
    let is_ours = |name: &OsString| {
        let name = name.to_string_lossy();
        name.starts_with("DSH_RELAY_") || name.starts_with("LANGFUSE_")
    };
    std::env::vars_os().map(|(name, _)| name).filter(is_ours)
}

pub struct Process {
    child: Child,
    _tether: Option<ChildStdin>,
    lines: LocalBoxStream<'static, String>,
    recent: VecDeque<String>,
}

impl Process {
    pub fn spawn(launch: &Launch) -> Result<Self, LaunchError> {
        std::fs::create_dir_all(&launch.home)?;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", TETHER, "dsh"]).arg(&launch.program);
        command.args(["--profile", "web"]);
        if let Some(patch) = &launch.patch {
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
        info!(pid = child.id(), "started dsh");
        let output = [child.stdout.take().map(lines), child.stderr.take().map(lines)];
        let lines = stream::select_all(output.into_iter().flatten()).boxed_local();
        Ok(Self { _tether: child.stdin.take(), child, lines, recent: VecDeque::new() })
    }

    /// Waits for the URL, token included, that dsh prints once it serves.
    pub async fn url(&mut self) -> Result<Secret, LaunchError> {
        let announced = async {
            loop {
                let line = self.next_line().await?;
                if let Some(url) =
                    line.strip_prefix("dsh web: ").filter(|url| url.starts_with("http"))
                {
                    return Ok(Secret::new(url.split_whitespace().next().unwrap_or(url)));
                }
            }
        };
        let announced = tokio::time::timeout(START_TIMEOUT, announced).await;
        announced.unwrap_or_else(|_| Err(LaunchError::Silent(self.recent_output())))
    }

    /// Waits for the end, reading meanwhile: dsh can crash on a pipe that nobody empties.
    pub async fn ended(&mut self) -> LaunchError {
        loop {
            if let Err(ended) = self.next_line().await {
                return ended;
            }
        }
    }

    pub async fn stop(mut self) {
        if let Some(pid) = self.child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            let _ = kill_process(pid, Signal::TERM);
        }
        if tokio::time::timeout(STOP_TIMEOUT, self.ended()).await.is_err() {
            let _ = self.child.kill().await;
        }
    }

    async fn next_line(&mut self) -> Result<String, LaunchError> {
        static TOKEN: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"token=\S+").expect("a valid pattern"));
        let line = tokio::select! {
            biased;
            Some(line) = self.lines.next() => line,
            status = self.child.wait() => {
                return Err(LaunchError::Exited { status: status?, output: self.recent_output() });
            }
        };
        let shown = excerpt(&TOKEN.replace_all(&line, "token=[secret]"), 500).into_owned();
        debug!(target: "dsh", "{shown}");
        if self.recent.len() == KEPT_LINES {
            self.recent.pop_front();
        }
        self.recent.push_back(shown);
        Ok(line)
    }

    fn recent_output(&mut self) -> String {
        self.recent.make_contiguous().join("\n")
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
