//! Puts the relay together, serves until a signal, and takes it apart in order.

use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, watch};
use tracing::{info, warn};
use uuid::Uuid;

use super::startup::{self, StartError};
use super::storage::{self, Storage};
use super::{logging, reload};
use crate::actors::Services;
use crate::actors::cluster::Keeper;
use crate::actors::directory::Directory;
use crate::actors::exporter;
use crate::actors::gateway::Gateway;
use crate::actors::group::ActorGroup;
use crate::actors::journal::Journal;
use crate::actors::launcher::Launcher;
use crate::actors::link::Dsh;
use crate::actors::mirror::Mirror;
use crate::actors::pusher::Pushes;
use crate::actors::quota::Quota;
use crate::actors::registry::{Halt, Registry};
use crate::actors::rpc::Operations;
use crate::actors::watcher::Watcher;
use crate::config::{self, Config, Frozen};
use crate::dsh::process::Launch;
use crate::dsh::sign_in::Endpoint;
use crate::dsh::{DshError, Model, install, plugin};
use crate::metrics::Metrics;
use crate::net::Fetcher;
use crate::secret::Secret;
use crate::stores::{JournalStore, NodeStore, RelayDb, SessionStore};
use crate::{demo, http};

/// With the link's backoff, about three seconds for a dsh that is started alongside the relay.
const FIRST_LINK_ATTEMPTS: u32 = 3;
const HALT_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn run(file: Option<&Path>, demo: bool) -> Result<(), StartError> {
    let initial = config::load(file)?;
    logging::init(&initial.log)?;
    startup::check_sinks(&initial)?;
    let mut config = initial.clone();
    if demo {
        enter_demo(&mut config)?;
    }
    startup::allow_many_connections();
    let listener = startup::listen(&config)?;
    let (config, reloadable) = config.split();
    let config = Arc::new(config);
    let _lock = startup::lock_data_dir(&config.data_dir)?;
    let mut hangup = signal(SignalKind::hangup())?;

    let db = RelayDb::open(&config.data_dir.join("relay.db")).await?;
    let metrics = Arc::new(Metrics::default());
    let (reloaded, settings) = watch::channel(Arc::new(reloadable));
    let journal = JournalStore::open(db.clone()).await?;
    let journal = Journal::start(journal, settings.clone(), metrics.clone()).await?;
    let dsh = Dsh::start(config.dsh.enabled, metrics.clone());
    // The demo shares the installed dsh.
    let runtime = initial.data_dir.join("runtime");
    let capture_token = Secret::new(Uuid::new_v4().simple().to_string());
    let launcher = if config.dsh.enabled && config.dsh.url.is_empty() {
        let launch =
            prepare_launch(&config, &runtime, demo, listener.local_addr()?, &capture_token)?;
        Some(Launcher::start(launch, dsh.clone(), metrics.clone()).await?)
    } else {
        None
    };
    let model = await_dsh(&config, &dsh).await?;
    let Storage { tasks, pushes, publisher, archiver, cluster } =
        storage::open(&config, &db, &journal.store, &metrics).await?;
    let services = Services {
        directory: Directory::new(SessionStore(db.clone()), tasks.store.clone()),
        agent: Arc::new((&*config).into()),
        config,
        metrics,
        dsh,
        tasks,
        journal: journal.clone(),
        publisher,
        archiver,
        cluster,
        model,
    };
    let registry = start_sessions(&services, &db, pushes.clone()).await?;

    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let operations = Operations {
        registry: registry.clone(),
        fetcher: Fetcher::new(services.config.server.allow_private_urls)?,
        pushes,
        quota: Quota::new(&services.config.limits),
        streams: Arc::new(Semaphore::new(services.config.limits.open_streams)),
        services,
    };
    let group = ActorGroup::default();
    let server = start_serving(&group, listener, operations, settings, capture_token, demo)?;
    let handle = server.handle();
    let mut serving = actix::spawn(server);
    let ended = loop {
        tokio::select! {
            _ = hangup.recv() => reload::reload(file, &initial, &reloaded),
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
            ended = &mut serving => break ended.unwrap_or_else(|panic| Err(panic.into())),
        }
    };

    info!("stopping");
    let _ = registry.send(Halt { dsh_stops_too: launcher.is_some() }).timeout(HALT_TIMEOUT).await;
    // dsh first, so that its plugin can still deliver what it holds.
    if let Some(launcher) = launcher {
        launcher.stop().await;
    }
    handle.stop(true).await;
    let _ = journal.append(Vec::new()).await;
    group.stop().await;
    db.close().await;
    Ok(ended?)
}

async fn await_dsh(config: &Frozen, dsh: &Dsh) -> Result<Option<Model>, StartError> {
    if !config.dsh.enabled {
        return Ok(None);
    }
    if !config.dsh.url.is_empty() {
        dsh.set_endpoint(Some(Endpoint::attached(config)));
    }
    // A dsh that is starting listens before it has its routes, and then looks like another protocol.
    let may_pass = |cause: &DshError| cause.is_outage() || matches!(cause, DshError::Protocol(_));
    let connection =
        dsh.connected(|failures, cause| !may_pass(cause) || failures > FIRST_LINK_ATTEMPTS).await?;
    startup::check_agent(&config.agent, &connection.client).await
}

async fn start_sessions(
    services: &Services,
    db: &RelayDb,
    pushes: Pushes,
) -> Result<Addr<Registry>, StartError> {
    let keeper = match services.cluster.clone() {
        Some(cluster) => {
            Some(Keeper::join(cluster, NodeStore(db.clone()), services.clone(), pushes).await)
        }
        None => None,
    };
    let unfinished = services.tasks.store.sessions_with_unfinished_tasks().await?;
    let registry = Registry::start(services.clone(), unfinished);
    if let Some(keeper) = keeper {
        keeper.keep_beating(registry.clone());
    }
    Watcher::start(services.clone(), registry.clone());
    Ok(registry)
}

fn start_serving(
    group: &ActorGroup,
    listener: TcpListener,
    operations: Operations,
    settings: crate::config::LiveSettings,
    capture_token: Secret,
    is_demo: bool,
) -> Result<actix_web::dev::Server, StartError> {
    let services = &operations.services;
    let (config, address) = (services.config.clone(), listener.local_addr()?);
    let (Journal { store, head, .. }, metrics) = (&services.journal, &services.metrics);
    let mirror = Mirror::start(
        group,
        store.clone(),
        head.clone(),
        config.data_dir.clone(),
        settings.clone(),
        metrics.clone(),
    );
    exporter::start(
        group,
        store.clone(),
        head.clone(),
        services.tasks.clone(),
        settings.clone(),
        metrics.clone(),
    );
    let webhooks = Semaphore::new(config.limits.open_webhooks);
    let server = http::serve(
        listener,
        http::Shared {
            gateway: Gateway::start(operations.clone()),
            sockets: Arc::new(Semaphore::new(config.limits.open_sockets)),
            operations,
            mirror,
            settings,
            webhooks,
            capture_token,
            peers: http::peer_client()?,
            is_demo,
        },
    )?;
    info!(data_dir = %config.data_dir.display(), "ready");
    let _ = writeln!(std::io::stdout(), "listening on http://{address}");
    Ok(server)
}

fn enter_demo(config: &mut Config) -> Result<(), StartError> {
    if !config.dsh.url.is_empty() || !config.dsh.enabled {
        return Err(StartError::DemoAttached);
    }
    if !config.mirror.url.is_empty() || config.clone().split().1.exports_traces() {
        warn!("demo: its conversations go to the configured mirror.url and trace exporter too");
    }
    // Otherwise the script would be handed real callers' contexts.
    if config.tasks.store.is_remote() || config.tasks.gcs.archive_workspace {
        warn!("demo: it uses no Redis, GCS or cluster");
        (config.tasks, config.cluster) = Default::default();
    }
    config.data_dir.push("demo");
    config.dsh.home = PathBuf::new();
    config.agent.description.push_str(" (demo: the model is scripted)");
    warn!(
        "demo: dsh is real, but its model is a script, not an AI. Try: dsh-relay send '@stream 40 50'"
    );
    Ok(())
}

/// This may block while it installs dsh, but nothing that needs the thread has been started.
fn prepare_launch(
    config: &Frozen,
    runtime: &Path,
    demo: bool,
    mut relay: SocketAddr,
    token: &Secret,
) -> Result<Launch, StartError> {
    const TOKEN_VARIABLE: &str = "DSH_CAPTURE_TOKEN";
    let mut launch = Launch::new(install::locate(&config.dsh, runtime)?, config);
    if demo {
        launch.environment = demo::environment(&demo::start_model()?);
    } else if std::env::var_os("DEEPSEEK_API_KEY").is_none() {
        warn!(
            "DEEPSEEK_API_KEY is not set, so tasks fail unless dsh has a stored key; --demo needs none"
        );
    }
    relay.set_ip(startup::reachable(relay.ip()));
    // Also without an exporter, since SIGHUP can add one. The plugin asks before it captures.
    let settings = plugin::Settings {
        url: format!("http://{relay}/webhooks/dsh"),
        token_env: TOKEN_VARIABLE,
        events: false,
    };
    launch.patch = Some(plugin::write(&config.data_dir.join("plugin"), &settings)?);
    launch.environment.push((TOKEN_VARIABLE, token.expose().to_owned()));
    Ok(launch)
}
