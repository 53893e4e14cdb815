//! The inner end of the control socket.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::rc::Rc;

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpStream, UnixListener, UnixStream};

use crate::sandbox::control::{self, CONNECTION, LISTENERS};
use crate::sandbox::{DSH_PORT, EGRESS_PORT, SERVICES_PORT};

pub struct Sockets {
    control: UnixListener,
    /// Only a relay accepts on them. While there is none, calls wait in their queues.
    listeners: Rc<[TcpListener]>,
}

impl Sockets {
    /// The control socket is this process's input.
    pub fn open(loopback_hosts: &[SocketAddr]) -> io::Result<Self> {
        let control =
            std::os::unix::net::UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
        control.set_nonblocking(true)?;
        let proxies =
            [SERVICES_PORT, EGRESS_PORT].map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)));
        // One that cannot be bound, as below port 1024, can still be asked of the egress proxy.
        let hosts = loopback_hosts.iter().filter(|it| it.port() != DSH_PORT).map(TcpListener::bind);
        let listeners = proxies.into_iter().chain(hosts.filter(Result::is_ok));
        let listeners = listeners.collect::<io::Result<_>>()?;
        Ok(Self { control: UnixListener::from_std(control)?, listeners })
    }

    pub async fn serve(self) -> io::Error {
        loop {
            match self.control.accept().await {
                Ok((stream, _)) => drop(actix::spawn(answer(stream, self.listeners.clone()))),
                Err(error) => return error,
            }
        }
    }
}

async fn answer(mut relay: UnixStream, listeners: Rc<[TcpListener]>) -> io::Result<()> {
    let first = relay.read_u8().await?;
    if first == LISTENERS {
        return control::send(&relay, &Vec::from_iter(listeners.iter().map(AsFd::as_fd))).await;
    }
    let mut dsh = TcpStream::connect((Ipv4Addr::LOCALHOST, DSH_PORT)).await?;
    if first == CONNECTION {
        // Taken out of this process's event loop, which would otherwise wake for each delta.
        return control::send(&relay, &[dsh.into_std()?.as_fd()]).await;
    }
    dsh.set_nodelay(true)?;
    dsh.write_u8(first).await?;
    copy_bidirectional(&mut relay, &mut dsh).await.map(drop)
}
