//! Sandboxed workers as the host sees them, and the run of the conversation suites inside sandboxes.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Pid, Signal, kill_process_group};
use sha2::{Digest, Sha256};

use super::*;

thread_local! {
    /// Of the relay that this test started last.
    pub(super) static DATA_DIR: RefCell<PathBuf> = RefCell::default();
}

/// In this run every launched dsh is in a sandbox, and one that lingers takes the attached one's place.
pub fn runs_sandboxed() -> bool {
    std::env::var_os("RELAY_TEST_SANDBOX").is_some()
}

/// The folder of a caller at an agent. The anonymous one's name is empty.
pub fn sandbox_of(data_dir: &Path, agent: &str, caller: &str) -> PathBuf {
    let (name, hash) =
        (if caller.is_empty() { "anonymous" } else { caller }, Sha256::digest(caller));
    data_dir.join(format!("sandboxes/{agent}/{name}-{}", hex::encode(&hash[..12])))
}

/// Each launched dsh's folder and record, oldest first.
pub fn workers_of(data_dir: &Path) -> Vec<(PathBuf, Value)> {
    let folders = fs::read_dir(data_dir.join("workers")).into_iter().flatten().flatten();
    let read = |folder: PathBuf| {
        let record = serde_json::from_slice(&fs::read(folder.join("worker.json")).ok()?).ok()?;
        Some((folder, record))
    };
    let mut all: Vec<_> = folders.filter_map(|entry| read(entry.path())).collect();
    all.sort_by(|a, b| a.0.cmp(&b.0));
    all
}

/// Kills those that linger.
pub fn end_workers(data_dir: &Path) {
    workers_of(data_dir).iter().for_each(|(folder, record)| end_worker(folder, record));
}

pub fn end_worker(folder: &Path, record: &Value) {
    let flags = OFlags::WRONLY | OFlags::NONBLOCK;
    // While something reads it, the id is still that worker's.
    if rustix::fs::open(folder.join("tether"), flags, Mode::empty()).is_ok() {
        let group = Pid::from_raw(record["pid"].as_i64().unwrap() as i32).unwrap();
        let _ = kill_process_group(group, Signal::KILL);
    }
}

/// The control socket of a worker. Its own path may be too long for a socket.
fn socket_path(worker_folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", worker_folder.as_raw_fd()).into()
}

fn splice(mut inner: UnixStream, mut outer: TcpStream) {
    let (mut from, mut to) = (outer.try_clone().unwrap(), inner.try_clone().unwrap());
    std::thread::spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
    std::thread::spawn(move || {
        (std::io::copy(&mut inner, &mut outer), outer.shutdown(Shutdown::Both))
    });
}

/// A port of the host that leads to the dsh of that worker, through its control socket.
pub(super) fn port_into(worker_folder: &Path) -> u16 {
    let (listener, folder) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), File::open(worker_folder).unwrap());
    let name = if worker_folder.join("real").exists() { "real" } else { "control" };
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for outer in listener.incoming().map_while(Result::ok) {
            UnixStream::connect(socket_path(&folder, name)).map(|inner| splice(inner, outer)).ok();
        }
    });
    port
}

/// Takes the place of a worker's control socket, so that all that a relay says to its dsh goes through the proxy.
pub(super) fn interpose(worker_folder: &Path) -> Proxy {
    fs::rename(worker_folder.join("control"), worker_folder.join("real")).unwrap();
    let (proxy, folder) = (Proxy::to(port_into(worker_folder)), File::open(worker_folder).unwrap());
    let (listener, port) =
        (UnixListener::bind(socket_path(&folder, "control")).unwrap(), proxy.port);
    let answer = move |mut relay: UnixStream| {
        let mut first = [0];
        relay.read_exact(&mut first)?;
        let mut space = [MaybeUninit::uninit(); 256];
        let sockets: Vec<OwnedFd> = if first == [0] {
            let (mut real, mut attached) = (
                UnixStream::connect(socket_path(&folder, "real"))?,
                RecvAncillaryBuffer::new(&mut space),
            );
            real.write_all(&first)?;
            recvmsg(real, &mut [IoSliceMut::new(&mut first)], &mut attached, RecvFlags::empty())?;
            let Some(RecvAncillaryMessage::ScmRights(listeners)) = attached.drain().next() else {
                panic!("no sockets")
            };
            listeners.collect()
        } else {
            let mut dsh = TcpStream::connect(("127.0.0.1", port))?;
            if first != [1] {
                return dsh.write_all(&first).map(|()| splice(relay, dsh));
            }
            dsh.set_nonblocking(true)?;
            vec![dsh.into()]
        };
        let (sockets, mut attached) =
            (Vec::from_iter(sockets.iter().map(AsFd::as_fd)), SendAncillaryBuffer::new(&mut space));
        attached.push(SendAncillaryMessage::ScmRights(&sockets));
        Ok(sendmsg(relay, &[IoSlice::new(&[0])], &mut attached, SendFlags::empty()).map(drop)?)
    };
    std::thread::spawn(move || {
        listener.incoming().map_while(Result::ok).for_each(|relay| drop(answer(relay)))
    });
    proxy
}

/// Kills dsh itself. `worker` is the id that the relay logs, which for a sandbox is bubblewrap's.
pub fn kill_dsh(worker: u32) {
    let child = |parent: &u32| {
        let newest = Command::new("pgrep")
            .args(["-P", &parent.to_string(), "-f", "sandbox-init|--profile web"])
            .output();
        String::from_utf8(newest.unwrap().stdout)
            .unwrap()
            .lines()
            .filter_map(|it| it.parse().ok())
            .find(|pid| !is_shell(*pid))
    };
    let lineage =
        std::iter::successors(Some(worker), |parent| runs_sandboxed().then(|| child(parent))?);
    kill_by_id(lineage.last().unwrap());
}

/// The watcher is one, and has the same arguments.
fn is_shell(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "sh\n")
}

/// A command that dsh asks approval for, and then runs outside its own sandbox.
pub fn with_full_access(command: &str) -> String {
    let permissions = "danger-full-access";
    tool(
        "bash",
        json!({"command": command, "description": "d", "sandbox_permissions": permissions, "justification": "a test"}),
    )
}

impl A2a {
    /// Allows every request of the task, and returns it once it has ended.
    pub async fn send_and_allow(&self, message: Value) -> Value {
        let mut task = self.send(message).await;
        while state(&task) == "INPUT_REQUIRED" {
            task = self.send(to(&task, "allow")).await;
        }
        task
    }

    /// What a command with full access prints, in a new context.
    pub async fn shell(&self, command: &str) -> String {
        answer(&self.send_and_allow(message(&with_full_access(command))).await)
    }
}
