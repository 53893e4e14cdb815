//! The control socket, by which the relay reaches into a sandbox's network.
//!
//! The relay makes it in the worker's folder, which the sandbox does not see, and the sandbox's first process
//! accepts on it. The first byte of a connection asks for sockets that were made inside, so that no process
//! has to copy the deltas. Any other first byte begins a request, which is forwarded to dsh.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{TcpStream, UnixStream};

use super::Meter;
use crate::config::MAX_LOOPBACK_HOSTS;

/// Asks for the sockets on which the sandbox's programs call out.
pub(super) const LISTENERS: u8 = 0;
/// Asks for a connection to dsh.
pub(super) const CONNECTION: u8 = 1;

const MAX_SOCKETS: usize = MAX_LOOPBACK_HOSTS + 2;
const TIMEOUT: Duration = Duration::from_secs(30);

/// Else a worker that is started meanwhile would inherit another's sockets.
#[cfg(target_os = "linux")]
const RECEIVE: RecvFlags = RecvFlags::CMSG_CLOEXEC;
#[cfg(not(target_os = "linux"))]
const RECEIVE: RecvFlags = RecvFlags::empty();

/// The relay's way into one running sandbox.
#[derive(Debug)]
pub struct Control {
    worker_folder: File,
    pub meter: Meter,
}

impl Control {
    pub fn open(worker_folder: &Path) -> io::Result<Self> {
        Ok(Self { worker_folder: File::open(worker_folder)?, meter: Meter::default() })
    }

    /// It holds for as long as this does. The folder's own path may be too long for a socket.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/control", self.worker_folder.as_raw_fd()).into()
    }

    /// For the sandbox's first process.
    pub fn bind(&self) -> io::Result<OwnedFd> {
        UnixListener::bind(self.path()).map(OwnedFd::from)
    }

    pub async fn listeners(&self) -> io::Result<Vec<std::net::TcpListener>> {
        Ok(self.ask(LISTENERS).await?.into_iter().map(Into::into).collect())
    }

    pub async fn connect_to_dsh(&self) -> io::Result<TcpStream> {
        let socket = self.ask(CONNECTION).await?.pop().ok_or(io::ErrorKind::ConnectionRefused)?;
        let stream = TcpStream::from_std(socket.into())?;
        stream.set_nodelay(true).map(|()| stream)
    }

    async fn ask(&self, request: u8) -> io::Result<Vec<OwnedFd>> {
        let asking = async {
            let mut stream = UnixStream::connect(self.path()).await?;
            stream.write_u8(request).await?;
            stream.async_io(Interest::READABLE, || receive(&stream)).await
        };
        tokio::time::timeout(TIMEOUT, asking).await?
    }
}

fn receive(stream: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_SOCKETS))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    if recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut attached, RECEIVE)?.bytes == 0 {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let sockets = |message| match message {
        RecvAncillaryMessage::ScmRights(sockets) => sockets.collect(),
        _ => Vec::new(),
    };
    Ok(attached.drain().flat_map(sockets).collect())
}

pub(super) async fn send(stream: &UnixStream, sockets: &[BorrowedFd<'_>]) -> io::Result<()> {
    let attempt = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_SOCKETS))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(sockets));
        Ok(sendmsg(stream, &[IoSlice::new(&[0])], &mut attached, SendFlags::empty()).map(drop)?)
    };
    stream.async_io(Interest::WRITABLE, attempt).await
}
