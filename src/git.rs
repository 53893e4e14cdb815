//! Runs the `git` program.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};

use crate::text::excerpt;

/// The first that can be told the address of a host, which the address guard needs.
const OLDEST_VERSION: [u32; 2] = [2, 37];
const STDERR_BYTES: u64 = 16 << 10;

#[derive(Debug, thiserror::Error)]
pub enum GitError {
    #[error("git is not on PATH; install the package git")]
    Missing,
    #[error("{0} is too old; {major}.{minor} is needed", major = OLDEST_VERSION[0], minor = OLDEST_VERSION[1])]
    TooOld(String),
    /// With all that it printed.
    #[error("git says: {}", last_words(.0))]
    Failed(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub type Output = BufReader<ChildStdout>;

pub struct Git {
    pub program: PathBuf,
    pub version: String,
}

impl Git {
    pub async fn find() -> Result<Self, GitError> {
        let program = which::which("git").map_err(|_| GitError::Missing)?.canonicalize()?;
        let version = line(Command::new(&program).arg("--version")).await?;
        let numbers = version.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse::<u32>);
        if numbers.lt(OLDEST_VERSION) {
            return Err(GitError::TooOld(version));
        }
        Ok(Self { program, version })
    }

    /// With the user's own settings.
    pub fn command(&self) -> Command {
        Command::new(&self.program)
    }
}

/// Gives the command no variable of the relay's, and each git in it only these settings and its repository's.
pub fn isolate(mut command: Command, settings: &[(String, String)]) -> Command {
    command.env_clear().current_dir("/").envs([
        // Where curl would look for a .netrc.
        ("HOME", "/dev/null"),
        ("LC_ALL", "C"),
        ("GIT_ATTR_NOSYSTEM", "1"),
        ("GIT_CONFIG_GLOBAL", "/dev/null"),
        ("GIT_CONFIG_NOSYSTEM", "1"),
        ("GIT_TERMINAL_PROMPT", "0"),
    ]);
    command.envs(IDENTITY).env("GIT_CONFIG_COUNT", settings.len().to_string());
    for (index, (key, value)) in settings.iter().enumerate() {
        command.env(format!("GIT_CONFIG_KEY_{index}"), key);
        command.env(format!("GIT_CONFIG_VALUE_{index}"), value);
    }
    command
}

const IDENTITY: [(&str, &str); 4] = [
    ("GIT_AUTHOR_NAME", "dsh-relay"),
    ("GIT_AUTHOR_EMAIL", "dsh-relay@localhost"),
    ("GIT_COMMITTER_NAME", "dsh-relay"),
    ("GIT_COMMITTER_EMAIL", "dsh-relay@localhost"),
];

/// What it prints, without the line's end.
pub async fn line(command: &mut Command) -> Result<String, GitError> {
    Ok(String::from_utf8_lossy(bytes(command).await?.trim_ascii_end()).into())
}

pub async fn bytes(command: &mut Command) -> Result<Vec<u8>, GitError> {
    let read_all = async |output: &mut Output| {
        let mut all = Vec::new();
        output.read_to_end(&mut all).await?;
        Ok::<_, GitError>(all)
    };
    Ok(read(command, read_all).await?.0)
}

/// `reader` must read to the end, or fail. Also returns the warnings. All its processes end if this is dropped.
pub async fn read<T, E: From<GitError>>(
    command: &mut Command,
    reader: impl AsyncFnOnce(&mut Output) -> Result<T, E>,
) -> Result<(T, String), E> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let mut group = Group(command.spawn().map_err(GitError::Io)?);
    let pipes = group.0.stdout.take().zip(group.0.stderr.take());
    let (stdout, mut stderr) = pipes.ok_or(GitError::Io(io::ErrorKind::BrokenPipe.into()))?;
    let listening = async {
        let mut said = Vec::new();
        (&mut stderr).take(STDERR_BYTES).read_to_end(&mut said).await.map_err(GitError::Io)?;
        tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await.map_err(GitError::Io)?;
        Ok(String::from_utf8_lossy(said.trim_ascii()).into_owned())
    };
    let mut output = BufReader::with_capacity(64 << 10, stdout);
    let (result, said) = tokio::try_join!(reader(&mut output), listening)?;
    match group.0.wait().await.map_err(GitError::Io)? {
        status if status.success() => Ok((result, said)),
        status if said.is_empty() => Err(GitError::Failed(status.to_string()).into()),
        _ => Err(GitError::Failed(said).into()),
    }
}

struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        // It has an id only until it has been waited for.
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// In one line.
pub fn last_words(said: &str) -> String {
    let is_news = |line: &&str| !line.is_empty() && !line.starts_with("hint:");
    let lines = Vec::from_iter(said.lines().map(str::trim).filter(is_news));
    excerpt(&lines[lines.len().saturating_sub(4)..].join("; "), 600).into_owned()
}

/// By its first line. git would take a file that begins otherwise for a pointer to a repository. Blocks.
pub fn is_bundle(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(16).read_to_end(&mut start)?;
    Ok([b"# v2 git bundle\n", b"# v3 git bundle\n"].iter().any(|it| **it == *start))
}
