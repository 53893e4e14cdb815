//! What must be in place before the relay serves, each step with an error that says what to do.

use std::collections::HashSet;
use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::net::TcpSocket;

use crate::actors::group::ActorFailure;
use crate::actors::pool::PoolError;
use crate::config::{Config, ConfigError, Role};
use crate::domain::caller::Caller;
use crate::dsh::install::InstallError;
use crate::http::Listeners;
use crate::ids::AgentId;
use crate::sandbox::SandboxError;
use crate::stores::{JournalError, StoreError, Target};

const ACCEPT_BACKLOG: u32 = 4096;
#[cfg(target_os = "linux")]
const STALL_TIMEOUT_MS: u32 = 300_000;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("log.level or RUST_LOG: {0}")]
    LogFilter(#[from] tracing_subscriber::filter::ParseError),
    #[error(
        "--demo launches its own dsh, so it cannot be used with dsh.url or without dsh.enabled"
    )]
    DemoAttached,
    #[error(
        "server.host {0} is not loopback, and whoever reaches the relay can run commands; add \
         [[auth.tokens]] or [auth.oidc], or set auth.proxy_authenticates if a proxy checks every caller"
    )]
    Exposed(String),
    #[error("cannot listen on {host}:{port} (server.host, {key}): {source}")]
    Listen { host: String, port: u16, key: &'static str, source: io::Error },
    #[error("cannot use data_dir {}: {source}", path.display())]
    DataDir { path: PathBuf, source: io::Error },
    #[error("another dsh-relay is using data_dir {}", .0.display())]
    DataDirInUse(PathBuf),
    #[error("mirror.url: {0}")]
    MirrorUrl(String),
    #[error("they have no tokens, and removing the last one takes a restart")]
    TokensRemoved,
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Journal(#[from] JournalError),
    #[error(transparent)]
    Install(#[from] InstallError),
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
    #[error(transparent)]
    Pool(#[from] PoolError),
    #[error(transparent)]
    Actor(#[from] ActorFailure),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot make an HTTP client: {}", crate::text::root_cause(.0))]
    Http(#[from] reqwest::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Sets `grpc.port` to the one that was bound, which the cards name.
pub fn listen(config: &mut Config) -> Result<Listeners, StartError> {
    let http = listen_on(config, config.server.port, "server.port")?;
    let grpc = config.grpc.port.map(|port| listen_on(config, port, "grpc.port")).transpose()?;
    if let Some(listener) = &grpc {
        config.grpc.port = Some(listener.local_addr()?.port());
    }
    Ok(Listeners { http, grpc })
}

fn listen_on(config: &Config, port: u16, key: &'static str) -> Result<TcpListener, StartError> {
    let host = &config.server.host;
    let failed = |source| StartError::Listen { host: host.clone(), port, key, source };
    let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs().map_err(failed)?;
    let address = addresses.min_by_key(SocketAddr::is_ipv6);
    let address = address.ok_or_else(|| failed(io::ErrorKind::AddrNotAvailable.into()))?;
    if !address.ip().is_loopback() && config.auth.is_open() && !config.auth.proxy_authenticates {
        return Err(StartError::Exposed(host.clone()));
    }
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Connections inherit this. Nothing else ends one whose reader never reads again.
        #[cfg(target_os = "linux")]
        rustix::net::sockopt::set_tcp_user_timeout(&socket, STALL_TIMEOUT_MS)?;
        socket.bind(address)?;
        socket.listen(ACCEPT_BACKLOG)?.into_std()
    };
    bind().map_err(failed)
}

/// The usual soft limit of 1,024 files is far below `limits.open_streams`.
pub fn allow_many_connections() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}

/// A sink whose service is down is no reason not to start, but one that can never work is.
pub fn check_sinks(config: &Config) -> Result<(), StartError> {
    let target = Target::parse(config.mirror.url.expose(), &config.data_dir);
    for warning in target.map_err(StartError::MirrorUrl)?.warnings {
        tracing::warn!("mirror.url: {warning}");
    }
    Ok(())
}

/// What to say if callers who are told apart could read each other's files and tokens.
pub fn shared_shell_warning(config: &Config) -> Option<String> {
    let (tokens, oidc) = (&config.auth.tokens, &config.auth.oidc);
    let callers = tokens.iter().filter(|token| token.role != Role::Webhook);
    let names: HashSet<_> = callers.map(|token| &token.name).collect();
    let has_clients = |agent: &AgentId| {
        let mut clients = tokens.iter().filter(|token| token.role == Role::Client);
        oidc.offers(agent, Role::Client)
            || clients.any(|token| Caller::holder_of(token).may_use(agent))
    };
    let agents = [&config.agent].into_iter().chain(&config.agents);
    let open = agents.filter(|it| !it.is_sandboxed() && has_clients(&it.id));
    let open: Vec<_> = open.map(|it| it.id.as_str()).collect();
    let count = if oidc.is_on() { "the".to_owned() } else { names.len().to_string() };
    (config.dsh.enabled && (names.len() > 1 || oidc.is_on()) && !open.is_empty()).then(|| {
        format!(
            "{count} callers share an agent without a sandbox ({}), so each can read the others' files and \
             tokens, and the model key; set its sandbox.enabled = true",
            open.join(", ")
        )
    })
}

pub fn create_data_dir(path: &Path) -> Result<(), StartError> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
    let writable =
        created.and_then(|()| Ok(rustix::fs::access(path, rustix::fs::Access::WRITE_OK)?));
    writable.map_err(|source| StartError::DataDir { path: path.to_owned(), source })
}

/// Two relays on one folder would both run its unfinished tasks. The lock lasts as long as the file.
pub fn lock_data_dir(path: &Path) -> Result<File, StartError> {
    let failed = |source| StartError::DataDir { path: path.to_owned(), source };
    create_data_dir(path)?;
    let lock = File::create(path.join("relay.lock")).map_err(failed)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(StartError::DataDirInUse(path.to_owned())),
        Err(TryLockError::Error(source)) => Err(failed(source)),
    }
}

/// Where a process on this machine finds a relay with that address.
pub fn reachable(bound: SocketAddr) -> SocketAddr {
    let ip = match bound.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        other => other,
    };
    SocketAddr::new(ip, bound.port())
}
