//! Child processes that cannot outlive the test run.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

pub const RELAY: &str = env!("CARGO_BIN_EXE_dsh-relay");

/// A command whose process group is killed when its stdin closes, so also when this process dies.
/// It sees none of the developer's settings for dsh, the relay or Langfuse.
pub fn tethered(program: impl AsRef<OsStr>) -> Command {
    let script =
        r#"exec 3<&0; (read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-"#;
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script, "sh"]).arg(program).process_group(0);
    isolate(&mut command).stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

pub fn isolate(command: &mut Command) -> &mut Command {
    for (name, _) in std::env::vars() {
        if ["DSH_", "DEEPSEEK_", "LANGFUSE_", "RUST_LOG"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
        {
            command.env_remove(name);
        }
    }
    command
}

/// That of a virtual environment that `scripts/test-all` has made.
pub fn python(environment: &str) -> PathBuf {
    let tools = std::env::var_os("RELAY_TEST_TOOLS").expect("run this through scripts/test-all");
    Path::new(&tools).join(environment).join("bin/python")
}

pub struct Running(pub Child);

impl Running {
    /// The rest of the first line of stdout that starts with `prefix`. `None` if there is none.
    pub fn line_after(&mut self, prefix: &str) -> Option<String> {
        let mut lines = BufReader::new(self.0.stdout.take().unwrap()).lines().map_while(Result::ok);
        let found = lines.find_map(|line| line.strip_prefix(prefix).map(str::to_owned));
        std::thread::spawn(move || lines.count());
        found
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        // `wait` would close stdin first, and the tether would turn every stop into a kill.
        let _tether = self.0.stdin.take();
        self.0.wait().unwrap()
    }

    pub fn kill(&mut self) {
        let _ = self.0.kill();
        self.wait();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Fails unless it succeeds. After a line `control: …` it waits until `control` has done that to the servers.
pub async fn run_controlled(mut program: Command, mut control: impl AsyncFnMut(&str)) {
    let mut program =
        Running(program.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    for line in BufReader::new(program.0.stdout.take().unwrap()).lines().map_while(Result::ok) {
        println!("{line}");
        if let Some(command) = line.strip_prefix("control: ") {
            control(command).await;
            writeln!(program.0.stdin.as_ref().unwrap()).unwrap();
        }
    }
    assert!(program.wait().success());
}

/// A zombie counts as gone: in a container, nothing may be there to collect an orphan.
pub fn is_alive(pid: u32) -> bool {
    let state =
        Command::new("ps").args(["-o", "stat=", "-p", &pid.to_string()]).output().unwrap().stdout;
    !state.trim_ascii().is_empty() && !state.trim_ascii().starts_with(b"Z")
}

pub fn kill_by_id(pid: u32) {
    kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL).unwrap();
}

/// A folder in `target`, removed on drop. dsh's sandbox lets the agent write anywhere in `/tmp`.
pub fn scratch() -> tempfile::TempDir {
    tempfile::Builder::new().prefix("scratch-").tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}
