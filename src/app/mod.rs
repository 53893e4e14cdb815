//! Puts the relay together, serves until a signal, and takes it apart in order.

mod actors;
mod api;
mod launch;
mod logging;
mod reload;
pub mod startup;
mod storage;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use actix_web::dev::Server;
use futures_util::future::OptionFuture;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::services::a2a::Endpoint;
use crate::stores::workers::WorkerFolders;
use crate::{config, http};
use actors::Actors;
use startup::StartError;

const HALT_TIMEOUT: Duration = Duration::from_secs(10);
const FREE_MEMORY_EVERY: Duration = Duration::from_secs(5);

pub async fn run(file: Option<&Path>, is_demo: bool) -> Result<(), StartError> {
    let initial = config::load(file)?;
    logging::init(&initial.log)?;
    startup::check_sinks(&initial)?;
    let mut config = initial.clone();
    if is_demo {
        launch::enter_demo(&mut config)?;
    }
    startup::shared_shell_warning(&config).inspect(|warning| warn!("{warning}"));
    startup::allow_many_connections();
    let listeners = startup::listen(&mut config)?;
    let (address, (config, reloadable)) = (listeners.http.local_addr()?, config.split());
    let _lock = startup::lock_data_dir(&config.data_dir)?;
    let mut hangup = signal(SignalKind::hangup())?;
    let (reloaded, settings) = watch::channel(Arc::new(reloadable));

    let capture_token =
        WorkerFolders::of(&config.data_dir).capture_token(!config.workers.linger.is_zero())?;
    // The demo shares the installed dsh.
    let runtime = initial.data_dir.join("runtime");
    let sources = launch::dsh_sources(&config, &runtime, is_demo, address, &capture_token)?;
    let actors = Actors::start(Arc::new(config), settings, sources).await?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (api, stopping) =
        (api::assemble(&actors, capture_token, is_demo)?, CancellationToken::new());
    let servers = http::serve(listeners, api, &stopping)?;
    announce_agents(&actors, address);
    info!(data_dir = %actors.config.data_dir.display(), "ready");
    let _ = writeln!(std::io::stdout(), "listening on http://{address}");
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        warn!(%error, "cannot tell systemd that the relay is ready");
    }

    let signalled = async {
        let mut free_memory = tokio::time::interval(FREE_MEMORY_EVERY);
        loop {
            tokio::select! {
                _ = hangup.recv() => actors.storage.audit.record(reload::reload(file, &initial, &reloaded)),
                // By itself, the allocator gives memory back only while it is kept busy.
                _ = free_memory.tick() => mimalloc::collect(true),
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            }
        }
    };
    serve_until(signalled, servers, stopping, &actors).await
}

fn announce_agents(Actors { config, pool, .. }: &Actors, address: SocketAddr) {
    let own = format!("http://{}", startup::reachable(address));
    let url = if config.server.public_url.is_empty() { &own } else { &config.server.public_url };
    for homes in pool.all().filter(|_| config.dsh.enabled) {
        let Endpoint { agent, path, .. } = &*Endpoint::of(homes.agent.clone());
        info!("agent {}: give frameworks and A2A clients {url}{path}", agent.id);
    }
    if let Some(port) = config.grpc.port {
        info!("gRPC is on {}", SocketAddr::new(address.ip(), port));
    }
}

/// Also stops, with an error, if the server or an actor that the relay needs has ended.
async fn serve_until(
    stop: impl Future<Output = ()>,
    (server, grpc): (Server, Option<http::grpc::Server>),
    stopping: CancellationToken,
    actors: &Actors,
) -> Result<(), StartError> {
    let handle = server.handle();
    let mut serving = actix::spawn(server);
    let ended = tokio::select! {
        () = stop => Ok(()),
        failure = actors.group.failure() => Err(failure.into()),
        ended = &mut serving => ended.unwrap_or_else(|panic| Err(panic.into())).map_err(StartError::from),
    };

    info!("stopping");
    let _ = tokio::time::timeout(HALT_TIMEOUT, actors.registry.halt()).await;
    // dsh first, so that its plugin can still deliver what it holds.
    actors.pool.stop_processes().await;
    stopping.cancel();
    tokio::join!(handle.stop(true), OptionFuture::from(grpc.map(http::grpc::Server::stopped)));
    actors.storage.flush().await;
    actors.pool.stop_actors().await;
    actors.background.stop().await;
    actors.group.stop().await;
    actors.storage.close().await;
    ended
}
