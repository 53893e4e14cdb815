//! Tells whether a connection to the relay comes from a dsh that it launched, or from one of its commands.
//!
//! Without tokens whoever connects is an admin, and dsh's own sandbox leaves commands the network. This works
//! on Linux, where the kernel names the socket at the other end and `/proc` the processes that hold it.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::DirEntryExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use sha2::{Digest, Sha256};

/// A launched dsh has this variable, and its commands inherit it. So one that has lost its parent is known
/// too. dsh would keep a name that begins with `DSH_` from them.
const MARK: &str = "LAUNCHED_BY_RELAY";

/// The variable and its value, for the workers of that data folder.
pub fn mark(data_dir: &Path) -> (&'static str, String) {
    (MARK, hex::encode(&Sha256::digest(data_dir.as_os_str().as_encoded_bytes())[..8]))
}

pub struct AgentProcesses {
    /// As it stands in an environment.
    mark: String,
    known: Mutex<HashMap<Process, bool>>,
}

/// Its id, and the inode of its folder in `/proc`, which differs when the id is used again.
type Process = (u32, u64);

impl AgentProcesses {
    pub fn new(data_dir: &Path) -> Self {
        let (name, value) = mark(data_dir);
        Self { mark: format!("{name}={value}"), known: Mutex::default() }
    }

    /// False where that cannot be told.
    pub fn hold_other_end(&self, stream: &tokio::net::TcpStream) -> bool {
        // One that has hung up cannot be traced, but its request can still be read.
        let (Ok(own), Ok(peer)) = (stream.local_addr(), stream.peer_addr()) else { return true };
        let inode = match socket_inode(peer, own) {
            Ok(Some(0)) => return true,
            Ok(Some(inode)) => inode,
            // It is on another machine, unless it has just been reset.
            Ok(None) => return stream.peer_addr().is_err(),
            Err(_) => return false,
        };
        let (agents, others) = self.sort_processes();
        let socket = format!("socket:[{inode}]");
        let held: Vec<_> = agents.iter().map(|pid| holds(*pid, &socket)).collect();
        if held.contains(&Some(true)) {
            return true;
        }
        // A command can hide its files, or end while it is looked for.
        match held.contains(&None) {
            true => !others.iter().any(|pid| holds(*pid, &socket) == Some(true)),
            false => socket_inode(peer, own).ok().flatten() != Some(inode),
        }
    }

    /// The agents' processes, and the others.
    fn sort_processes(&self) -> (Vec<u32>, Vec<u32>) {
        let process =
            |entry: fs::DirEntry| Some((entry.file_name().to_str()?.parse().ok()?, entry.ino()));
        let running: HashMap<u32, u64> =
            fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(process).collect();
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|(pid, inode), _| running.get(pid) == Some(inode));
        running.keys().partition(|pid| self.is_agents(**pid, &running, &mut known))
    }

    fn is_agents(
        &self,
        pid: u32,
        running: &HashMap<u32, u64>,
        known: &mut HashMap<Process, bool>,
    ) -> bool {
        let Some(process) = running.get(&pid).map(|inode| (pid, *inode)) else { return false };
        if let Some(is_agents) = known.get(&process) {
            return *is_agents;
        }
        known.insert(process, false);
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let is_agents = environment.split(|byte| *byte == 0).any(|it| it == self.mark.as_bytes())
            || parent(pid).is_some_and(|parent| {
                // A worker that the relay has just started does not have its variables yet.
                (parent == std::process::id() && environment_is_relays(&environment))
                    || self.is_agents(parent, running, known)
            });
        known.insert(process, is_agents);
        is_agents
    }
}

fn environment_is_relays(environment: &[u8]) -> bool {
    environment.is_empty() || fs::read("/proc/self/environ").is_ok_and(|own| own == environment)
}

fn parent(pid: u32) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name before it may hold anything.
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?.parse().ok()
}

/// `None` if it may not be looked at.
fn holds(pid: u32, socket: &str) -> Option<bool> {
    let is_denied = |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied;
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

/// Of the TCP socket on this machine with those ends. It is 0 once no process holds the socket.
/// This is one `SOCK_DIAG_BY_FAMILY` request, as sock_diag(7) describes. `/proc/net/tcp` would list them all.
#[cfg(target_os = "linux")]
fn socket_inode(own: SocketAddr, peer: SocketAddr) -> io::Result<Option<u32>> {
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
    Ok(is_found.then(|| u32::from_ne_bytes([reply[84], reply[85], reply[86], reply[87]])))
}

#[cfg(not(target_os = "linux"))]
fn socket_inode(_: SocketAddr, _: SocketAddr) -> io::Result<Option<u32>> {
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
        let (listener, folder) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Path::new("/a"));
        let (address, processes) = (listener.local_addr().unwrap(), AgentProcesses::new(folder));
        let connect = format!(
            "import socket; s = socket.create_connection(('127.0.0.1', {})); s.send(b'!')",
            address.port()
        );
        let waits = format!("{connect}; s.recv(1)");
        for (data_dir, script, python, is_agents) in [
            ("/a", r#"python3 -c "$0""#, &waits, true),
            ("/a", r#"env -u LAUNCHED_BY_RELAY python3 -c "$0"; true"#, &waits, true),
            ("/a", r#"(python3 -c "$0" &)"#, &waits, true),
            ("/b", r#"python3 -c "$0""#, &waits, false),
        ] {
            let mut command = Command::new("/bin/sh");
            command.args(["-c", script, python]).envs([mark(Path::new(data_dir))]);
            let mut child = command.spawn().unwrap();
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
