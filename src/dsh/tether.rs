//! Ends a dsh when no relay has it any more, however the relay has ended.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::{self, OpenOptions, Receiver, Sender};

/// Becomes dsh, leaving behind a watcher in dsh's process group. The watcher's input is a pipe from the
/// relay, which the kernel closes however the relay dies. Each line on it says for how many seconds the
/// watcher is then to wait for another relay. At the end it gives dsh two seconds to write out its log,
/// and ends the whole group. dsh's two outputs are joined, so that its warnings are read before its URL.
/// What the script gets as its second output becomes dsh's input.
pub const SCRIPT: &str = r#"exec 3<&0
(
  trap '' TERM
  left=0
  while :; do
    if read -r line <&3; then left=$line
    elif [ "$left" -gt 0 ]; then sleep 1; left=$((left - 1))
    else break
    fi
  done
  kill -TERM 0; sleep 2; kill -KILL 0
) >/dev/null 2>&1 &
exec "$@" <&2 3<&- 2>&1"#;

/// Goes before the script for a sandbox. bubblewrap would end on the signal, and not wait for dsh to. The
/// sandbox's first process, which is in the same group, passes it on.
pub const IGNORE_TERM: &str = "trap '' TERM\n";

const INPUT: &str = "tether";
const OUTPUT: &str = "output";

/// The relay's ends of the two pipes to a dsh.
pub struct Pipes {
    pub tether: Tether,
    pub output: Receiver,
}

/// The watcher's input.
pub struct Tether(Sender);

impl Pipes {
    /// Also returns the script's input and output.
    pub fn new() -> io::Result<(Self, Stdio, Stdio)> {
        let ((input, stdin), (stdout, output)) = (pipe::pipe()?, pipe::pipe()?);
        let (stdin, stdout) = (stdin.into_blocking_fd()?, stdout.into_blocking_fd()?);
        Ok((Self { tether: Tether(input), output }, stdin.into(), stdout.into()))
    }

    /// The same with named pipes in `folder`, which a later relay can open.
    pub async fn named(folder: &Path) -> io::Result<(Self, Stdio, Stdio)> {
        let (input, output) = (folder.join(INPUT), folder.join(OUTPUT));
        // macOS has no call for this that is safe to use from Rust.
        let mut mkfifo = tokio::process::Command::new("mkfifo");
        let made = mkfifo.args(["-m", "600"]).args([&input, &output]).output().await?;
        if !made.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(made.stderr.trim_ascii())));
        }
        let stdin = OpenOptions::new().open_receiver(input)?.into_blocking_fd()?;
        // Being a reader too, dsh can write while no relay reads.
        let stdout = std::fs::File::options().read(true).write(true).open(output)?;
        Ok((Self::open(folder)?, stdin.into(), stdout.into()))
    }

    /// Fails if the watcher has ended.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let tether = Tether(OpenOptions::new().open_sender(folder.join(INPUT))?);
        let output = OpenOptions::new().open_receiver(folder.join(OUTPUT))?;
        // Linux reports a pipe's end only once a writer has left, and dsh may be gone already.
        drop(OpenOptions::new().open_sender(folder.join(OUTPUT))?);
        Ok(Self { tether, output })
    }
}

impl Tether {
    /// Sets how long dsh is left running once this is dropped, or the relay has died.
    pub async fn set_linger(&mut self, linger: Duration) -> io::Result<()> {
        let seconds = linger.as_millis().div_ceil(1000);
        self.0.write_all(format!("{seconds}\n").as_bytes()).await
    }
}
