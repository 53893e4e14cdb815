//! Starts the actors, each with the handles that it uses.

use std::rc::Rc;
use std::sync::Arc;

use tracing::warn;

use super::startup::StartError;
use super::storage::{Storage, Uploads};
use crate::actors::exporter;
use crate::actors::group::ActorGroup;
use crate::actors::heartbeat::Heartbeat;
use crate::actors::mirror::Mirror;
use crate::actors::pool::{DshSource, Pool};
use crate::actors::publisher::Publisher;
use crate::actors::pusher::Pusher;
use crate::actors::quota::Quota;
use crate::actors::registry::Registry;
use crate::actors::repos::Repos;
use crate::actors::retention::Remover;
use crate::actors::session::{SessionFactory, TaskStorage};
use crate::actors::tasks::Tasks;
use crate::actors::worker::{ActiveSessions, WorkerFactory};
use crate::config::{Frozen, LiveSettings};
use crate::domain::context::Namespace;
use crate::ids::{CallerId, SessionId};
use crate::metrics::Metrics;
use crate::net::Notifier;
use crate::stores::files::PresentedFiles;
use crate::stores::push::PushStore;
use crate::stores::{NodeStore, StoreError, Write};
use crate::time::Timestamp;

/// A running relay without its server. Only `app` sees this.
pub struct Actors {
    pub config: Arc<Frozen>,
    pub settings: LiveSettings,
    pub metrics: Arc<Metrics>,
    pub group: ActorGroup,
    /// These ask the others from threads of their own, so they stop first.
    pub background: ActorGroup,
    pub storage: Storage,
    pub pool: Pool,
    pub registry: Registry,
    pub publisher: Option<Publisher>,
    pub pusher: Pusher,
    pub quota: Quota,
    pub mirror: Mirror,
    pub remover: Remover,
    pub repos: Repos,
}

impl Actors {
    /// Waits for the first workers, and for no other service: one that is down is no reason not to start.
    /// `sources` are in the order of [`Frozen::all_agents`].
    pub async fn start(
        config: Arc<Frozen>,
        settings: LiveSettings,
        sources: Vec<DshSource>,
    ) -> Result<Self, StartError> {
        let (group, metrics) = (ActorGroup::default(), Arc::new(Metrics::default()));
        let (storage, saved_tasks) = Storage::open(&group, &config, &settings, &metrics).await?;
        let Storage { db, journal, tasks, directory, cluster, audit, ledger, events, .. } =
            &storage;

        let (active, active_sessions) = ActiveSessions::channel();
        let workers = WorkerFactory {
            group: group.clone(),
            journal: journal.clone(),
            tasks: tasks.clone(),
            directory: directory.clone(),
            cluster: cluster.clone(),
            active,
            follows_all: config.dsh.follow,
            metrics: metrics.clone(),
            last_id: Arc::default(),
            db: db.clone(),
            settings: settings.clone(),
            ledger: ledger.clone(),
            events: events.clone(),
            audit: audit.clone(),
        };
        let pool = Pool::start(workers, &config, sources).await?;

        let Uploads { publisher, archiver } = storage.start_uploads(&group, &config, &metrics)?;
        let notifier = Notifier::new(config.server.allow_private_urls)?;
        let pusher = Pusher::start(
            &group,
            (PushStore(db.clone()), storage.files.clone()),
            notifier,
            (tasks, saved_tasks),
            metrics.clone(),
        )
        .await?;
        let task_storage = Arc::new(TaskStorage {
            tasks: tasks.clone(),
            publisher: publisher.clone(),
            archiver: archiver.clone(),
        });
        let files = Arc::new(PresentedFiles::new(storage.files.clone(), &config.limits));
        let repos = Repos::start(&group, config.clone(), files.clone());
        let sessions = Rc::new(SessionFactory {
            repos: repos.clone(),
            pool: pool.clone(),
            storage: task_storage.clone(),
            files,
            audit: audit.clone(),
            journal: journal.clone(),
            metrics: metrics.clone(),
        });
        let registry = Registry::start(
            &group,
            config.limits.live_sessions,
            metrics.clone(),
            move |namespace, id, registry| sessions.start(namespace, id, registry),
        );
        if let Some(cluster) = cluster.clone() {
            let (store, registry, pusher, metrics) =
                (NodeStore(db.clone()), registry.clone(), pusher.clone(), metrics.clone());
            Heartbeat { cluster, store, storage: task_storage, registry, pusher, metrics }
                .start(&group)
                .await;
        }
        registry.resume(sessions_to_resume(tasks, &pool).await?, active_sessions);

        let (log, data_dir) = (&storage.journal_store, config.data_dir.clone());
        let background = group.subgroup();
        let mirror = Mirror::start(
            &background,
            (log.clone(), directory.clone()),
            journal.head(),
            data_dir,
            settings.clone(),
            metrics.clone(),
        );
        exporter::start(
            &background,
            log.clone(),
            journal.head(),
            tasks.clone(),
            settings.clone(),
            metrics.clone(),
        );
        let quota = Quota::start(
            &group,
            config.limits.running_tasks,
            tasks.clone(),
            directory.clone(),
            events.clone(),
        );
        let remover = Remover {
            config: config.clone(),
            settings: settings.clone(),
            db: db.clone(),
            files: storage.files.clone(),
            tasks: tasks.clone(),
            directory: directory.clone(),
            journal: journal.clone(),
            journal_store: log.clone(),
            events: events.clone(),
            mirror: mirror.clone(),
            pool: pool.clone(),
            registry: registry.clone(),
            publisher: publisher.clone(),
            archiver,
            cluster: cluster.clone(),
            metrics: metrics.clone(),
            searches: Arc::default(),
        };
        remover.start(&background);
        Ok(Self {
            config,
            settings,
            metrics,
            group,
            background,
            storage,
            pool,
            registry,
            publisher,
            pusher,
            quota,
            mirror,
            remover,
            repos,
        })
    }
}

/// The unfinished tasks of an agent that is no longer in the settings are failed, since nothing would end them.
async fn sessions_to_resume(
    tasks: &Tasks,
    pool: &Pool,
) -> Result<Vec<(Namespace, SessionId)>, StoreError> {
    let mut sessions = tasks.sessions_with_unfinished_tasks().await?;
    for (agent, session_id) in sessions.extract_if(.., |(agent, _)| pool.agent(agent).is_none()) {
        warn!(%agent, session = session_id.as_str(), "failing the tasks of an agent that is gone");
        for record in tasks.unfinished(&session_id).await? {
            let reason = format!("The agent {agent} was removed before the task was done.");
            let record = Arc::new(record.interrupted(&reason, Timestamp::now()));
            tasks.write(Write { record, message: None }).await?;
        }
    }
    let mut placed = Vec::new();
    for (agent, session_id) in sessions {
        let owner = tasks.session_owner(&session_id).await?.unwrap_or(CallerId::Anonymous);
        placed.push((Namespace { owner, agent }, session_id));
    }
    Ok(placed)
}
