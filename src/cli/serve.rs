//! Puts the relay together, serves until a signal, and takes it apart in order.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use actix::Arbiter;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tracing::{info, warn};

use super::logging;
use super::startup::{self, StartError};
use crate::actors::Services;
use crate::actors::launcher::Launcher;
use crate::actors::link::Dsh;
use crate::actors::registry::{Halt, Registry};
use crate::actors::rpc::Operations;
use crate::actors::task_store::Tasks;
use crate::auth::Tokens;
use crate::config::{Config, StoreKind};
use crate::dsh::install;
use crate::dsh::process::Launch;
use crate::dsh::sign_in::Endpoint;
use crate::metrics::Metrics;
use crate::net::Fetcher;
use crate::stores::{MemoryTasks, RelayDb, SqliteTasks, TaskStore};
use crate::{demo, http};

/// With the link's backoff, about three seconds for a dsh that is started alongside the relay.
const FIRST_LINK_ATTEMPTS: u32 = 3;
const MAX_SESSION_THREADS: usize = 4;
const HALT_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn run(mut config: Config, demo: bool) -> Result<(), StartError> {
    logging::init(&config.log)?;
    // The demo shares the installed dsh, and nothing else.
    let runtime = config.data_dir.join("runtime");
    if demo {
        enter_demo(&mut config)?;
    }
    startup::allow_many_connections();
    let listener = startup::listen(&config)?;
    let _lock = startup::lock_data_dir(&config.data_dir)?;
    let (config, metrics) = (Arc::new(config), Arc::new(Metrics::default()));

    let db = RelayDb::open(&config.data_dir.join("relay.db")).await?;
    let store: Arc<dyn TaskStore> = match config.tasks.store {
        StoreKind::Sqlite => Arc::new(SqliteTasks(db.clone())),
        StoreKind::Memory => Arc::new(MemoryTasks::default()),
    };
    let unfinished = store.sessions_with_unfinished_tasks().await?;

    let dsh = Dsh::start(&Arbiter::new().handle(), metrics.clone());
    let launcher = connect_dsh(&config, &runtime, demo, &dsh, &metrics).await?;
    let connection = dsh
        .connected(|failures, cause| !cause.is_outage() || failures > FIRST_LINK_ATTEMPTS)
        .await?;
    let model = startup::check_agent(&config.agent, &connection.client).await?;

    let tasks = Tasks::start(store, metrics.clone());
    let services = Services { config: config.clone(), metrics, dsh, tasks, model };
    let threads =
        std::thread::available_parallelism().map_or(1, usize::from).min(MAX_SESSION_THREADS);
    let arbiters = (0..threads).map(|_| Arbiter::new().handle()).collect();
    let registry = Registry::start(services.clone(), arbiters, unfinished);
    let operations = Operations {
        services,
        registry: registry.clone(),
        fetcher: Fetcher::new(config.server.allow_private_urls)?,
        streams: Arc::new(Semaphore::new(config.limits.open_streams)),
    };

    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let address = listener.local_addr()?;
    let server = http::serve(
        listener,
        http::Shared { operations, tokens: Tokens::new(&config.auth.tokens) },
    )?;
    let handle = server.handle();
    let mut serving = actix::spawn(server);
    info!(data_dir = %config.data_dir.display(), "ready");
    let _ = writeln!(std::io::stdout(), "listening on http://{address}");

    let ended = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        ended = &mut serving => ended.unwrap_or_else(|panic| Err(panic.into())),
    };
    info!("stopping");
    let _ = registry.send(Halt { dsh_stops_too: launcher.is_some() }).timeout(HALT_TIMEOUT).await;
    let stop_dsh = async {
        if let Some(launcher) = launcher {
            launcher.stop().await;
        }
    };
    tokio::join!(handle.stop(true), stop_dsh);
    db.close().await;
    Ok(ended?)
}

fn enter_demo(config: &mut Config) -> Result<(), StartError> {
    if !config.dsh.url.is_empty() {
        return Err(StartError::DemoAttached);
    }
    config.data_dir.push("demo");
    config.dsh.home = PathBuf::new();
    config.agent.description.push_str(" (demo: the model is scripted)");
    warn!(
        "demo: dsh is real, but its model is a script, not an AI. Try: dsh-relay send '@stream 40 50'"
    );
    Ok(())
}

/// Points the link at a running dsh, or launches one.
async fn connect_dsh(
    config: &Config,
    runtime: &Path,
    demo: bool,
    dsh: &Dsh,
    metrics: &Arc<Metrics>,
) -> Result<Option<Launcher>, StartError> {
    if !config.dsh.url.is_empty() {
        let cookie_file = Some(config.data_dir.join("dsh-cookie"));
        dsh.set_endpoint(Some(Endpoint { url: config.dsh.url.clone(), cookie_file }));
        return Ok(None);
    }
    // This may block for a while, but nothing else has been started that needs the thread.
    let program = install::locate(&config.dsh, runtime)?;
    let home = Some(config.dsh.home.clone()).filter(|home| !home.as_os_str().is_empty());
    let home = home.unwrap_or_else(|| config.data_dir.join("dsh-home"));
    let environment = if demo { demo::environment(&demo::start_model()?) } else { Vec::new() };
    if !demo && std::env::var_os("DEEPSEEK_API_KEY").is_none() {
        warn!(
            "DEEPSEEK_API_KEY is not set, so tasks fail unless dsh has a stored key; --demo needs none"
        );
    }
    let launch = Launch { program, home, environment };
    Ok(Some(Launcher::start(launch, dsh.clone(), metrics.clone()).await?))
}
