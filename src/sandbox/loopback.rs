//! Tells whether a connection to the relay comes from a dsh that it launched, or from one of its commands.
//!
//! Without tokens whoever connects is an admin, and dsh's own sandbox leaves commands the network. This works
//! on Linux, where the kernel names the socket at the other end and `/proc` the processes that hold it.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::DirEntryExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};

/// A launched dsh is marked by a lower limit on file locks than the relay has. Linux does not enforce that
/// limit, every command inherits it, and none can raise it or lose it with its variables or its parent.
static OWN_LIMIT: LazyLock<u64> = LazyLock::new(|| lock_limit("self").unwrap_or(UNLIMITED));
const UNLIMITED: u64 = 1 << 31;
/// A process that was looked at before it was marked has to be looked at again.
static MARKED: AtomicU64 = AtomicU64::new(0);

/// For a process that has just been started, and has no commands yet.
pub fn mark(pid: u32) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        use rustix::process::{Pid, Resource, Rlimit, prlimit};
        let (pid, limit) = (Pid::from_raw(pid.cast_signed()), Some(OWN_LIMIT.saturating_sub(1)));
        let pid = pid.ok_or(io::ErrorKind::InvalidInput)?;
        prlimit(Some(pid), Resource::Locks, Rlimit { current: limit, maximum: limit })?;
    }
    MARKED.fetch_add(1, Ordering::SeqCst);
    Ok(())
}

#[derive(Default)]
pub struct AgentProcesses(Mutex<Known>);

#[derive(Default)]
struct Known {
    marked: u64,
    /// By id, and by the inode of its folder in `/proc`, which differs when the id is used again.
    is_agents: HashMap<(u32, u64), bool>,
}

/// A TCP socket on this machine.
#[derive(Clone, Copy, PartialEq)]
struct Socket {
    /// 0 once no process holds it.
    inode: u32,
    uid: u32,
}

impl AgentProcesses {
    /// False where that cannot be told.
    pub fn hold_other_end(&self, stream: &tokio::net::TcpStream) -> bool {
        // One that has hung up cannot be traced, but its request can still be read.
        let (Ok(own), Ok(peer)) = (stream.local_addr(), stream.peer_addr()) else { return true };
        let socket = match find_socket(peer, own) {
            Ok(Some(Socket { inode: 0, .. })) => return true,
            Ok(Some(socket)) => socket,
            // It is on another machine, unless it has just been reset.
            Ok(None) => return stream.peer_addr().is_err(),
            Err(_) => return false,
        };
        let ((agents, others), name) =
            (self.sort_processes(), format!("socket:[{}]", socket.inode));
        let held: Vec<_> = agents.iter().map(|pid| holds(*pid, &name)).collect();
        if held.contains(&Some(true)) {
            return true;
        }
        // A command can hide its files, or end while it is looked for.
        match held.contains(&None) && socket.uid == rustix::process::geteuid().as_raw() {
            true => !others.iter().any(|pid| holds(*pid, &name) == Some(true)),
            false => find_socket(peer, own).ok().flatten() != Some(socket),
        }
    }

    /// The agents' processes, and the others.
    fn sort_processes(&self) -> (Vec<u32>, Vec<u32>) {
        let (mut known, marked) =
            (self.0.lock().unwrap_or_else(PoisonError::into_inner), MARKED.load(Ordering::SeqCst));
        let mut before = std::mem::take(&mut known.is_agents);
        if std::mem::replace(&mut known.marked, marked) != marked {
            before.clear();
        }
        let (mut agents, mut others) = (Vec::new(), Vec::new());
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = entry.file_name().to_str().and_then(|it| it.parse().ok()) else {
                continue;
            };
            let is_marked = || lock_limit(pid).is_some_and(|limit| limit < *OWN_LIMIT);
            let is_agents = before.get(&(pid, entry.ino())).copied().unwrap_or_else(is_marked);
            known.is_agents.insert((pid, entry.ino()), is_agents);
            if is_agents { &mut agents } else { &mut others }.push(pid);
        }
        (agents, others)
    }
}

/// The hard one.
fn lock_limit(process: impl std::fmt::Display) -> Option<u64> {
    let limits = fs::read_to_string(format!("/proc/{process}/limits")).ok()?;
    let values = limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?;
    Some(values.split_whitespace().nth(1)?.parse().unwrap_or(UNLIMITED).min(UNLIMITED))
}

/// Its files are gone, and cannot be listed.
fn is_zombie(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|it| it.contains("\nState:\tZ") && it.contains("\nThreads:\t1\n"))
}

/// `None` if it may not be looked at.
fn holds(pid: u32, socket: &str) -> Option<bool> {
    let is_denied =
        |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied && !is_zombie(pid);
    let files = match fs::read_dir(format!("/proc/{pid}/fd")) {
        Ok(files) => files,
        Err(error) => return (!is_denied(&error)).then_some(false),
    };
    for file in files.flatten() {
        match fs::read_link(file.path()) {
            Ok(target) if target.as_os_str() == socket => return Some(true),
            Err(error) if is_denied(&error) => return None,
            _ => {}
        }
    }
    Some(false)
}

/// This is one `SOCK_DIAG_BY_FAMILY` request, as sock_diag(7) describes. `/proc/net/tcp` would list them all.
#[cfg(target_os = "linux")]
fn find_socket(own: SocketAddr, peer: SocketAddr) -> io::Result<Option<Socket>> {
    use std::net::IpAddr;

    use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink, socket_with};

    const LENGTH: u32 = 72;
    const BY_FAMILY: u16 = 20;
    const REQUEST: u16 = 1;
    const TCP: u8 = 6;
    const LISTENING: u8 = 10;
    let address = |end: SocketAddr| match end.ip().to_canonical() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    };
    let family =
        if own.ip().to_canonical().is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let (every_state, any_interface, no_cookie) = ([0xff; 4], [0; 4], [0xff; 8]);
    let request = [
        &LENGTH.to_ne_bytes()[..],
        &BY_FAMILY.to_ne_bytes(),
        &REQUEST.to_ne_bytes(),
        &[0; 8],
        &[family.as_raw() as u8, TCP, 0, 0],
        &every_state,
        &own.port().to_be_bytes(),
        &peer.port().to_be_bytes(),
        &address(own),
        &address(peer),
        &any_interface,
        &no_cookie,
    ];
    let kernel = socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    rustix::io::write(&kernel, &request.concat())?;
    let mut reply = [0; 1024];
    rustix::io::read(&kernel, &mut reply)?;
    let is_found = reply[4..6] == BY_FAMILY.to_ne_bytes() && reply[17] != LISTENING;
    let number =
        |at: usize| u32::from_ne_bytes([reply[at], reply[at + 1], reply[at + 2], reply[at + 3]]);
    Ok(is_found.then(|| Socket { uid: number(80), inode: number(84) }))
}

#[cfg(not(target_os = "linux"))]
fn find_socket(_: SocketAddr, _: SocketAddr) -> io::Result<Option<Socket>> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::process::Command;

    use tokio::io::AsyncReadExt;
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    #[tokio::test]
    async fn a_marked_process_and_its_children_are_told_from_any_other() {
        let (listener, processes) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), AgentProcesses::default());
        let address = listener.local_addr().unwrap();
        let connect = format!(
            "import socket; s = socket.create_connection(('127.0.0.1', {})); s.send(b'!'); s.recv(1)",
            address.port()
        );
        let hidden = format!("import ctypes; ctypes.CDLL(None).prctl(4, 0); {connect}");
        for (script, python, is_agents) in [
            (r#"python3 -c "$0""#, &connect, true),
            (r#"(env -i PATH="$PATH" python3 -c "$0" &)"#, &connect, true),
            (r#"python3 -c "$0""#, &hidden, true),
            (r#"python3 -c "$0""#, &connect, false),
        ] {
            let mut command = Command::new("/bin/sh");
            command.args(["-c", &format!("read -r _; {script}"), python]);
            let mut child = command.stdin(std::process::Stdio::piped()).spawn().unwrap();
            is_agents.then(|| mark(child.id()).unwrap());
            drop(child.stdin.take());
            let mut stream = listener.accept().await.unwrap().0;
            stream.read_u8().await.unwrap();
            assert_eq!(processes.hold_other_end(&stream), is_agents, "{script}");
            drop(stream);
            child.wait().unwrap();
        }

        let own = TcpStream::connect(address).await.unwrap();
        let mut stream = listener.accept().await.unwrap().0;
        assert!(!processes.hold_other_end(&stream));
        drop(own);
        stream.read_u8().await.unwrap_err();
        assert!(processes.hold_other_end(&stream), "one that has hung up is not let in");
    }
}
