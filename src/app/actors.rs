//! Starts the actors, each with the handles that it uses.

use std::sync::Arc;

use super::startup::StartError;
use super::storage::{Storage, Uploads};
use crate::actors::exporter;
use crate::actors::group::ActorGroup;
use crate::actors::heartbeat::Heartbeat;
use crate::actors::mirror::Mirror;
use crate::actors::publisher::Publisher;
use crate::actors::pusher::Pusher;
use crate::actors::quota::Quota;
use crate::actors::registry::Registry;
use crate::actors::session::{SessionFactory, TaskStorage};
use crate::actors::worker::{ActiveSessions, DshSource, Pool, WorkerFactory};
use crate::config::{Frozen, LiveSettings};
use crate::domain::agent::AgentProfile;
use crate::metrics::Metrics;
use crate::net::Notifier;
use crate::stores::NodeStore;
use crate::stores::files::PresentedFiles;
use crate::stores::push::PushStore;

/// A running relay without its server. Only `app` sees this.
pub struct Actors {
    pub config: Arc<Frozen>,
    pub settings: LiveSettings,
    pub agent: Arc<AgentProfile>,
    pub metrics: Arc<Metrics>,
    pub group: ActorGroup,
    pub storage: Storage,
    pub files: Arc<PresentedFiles>,
    pub pool: Pool,
    pub registry: Registry,
    pub publisher: Option<Publisher>,
    pub pusher: Pusher,
    pub quota: Quota,
    pub mirror: Mirror,
}

impl Actors {
    /// Waits for dsh, and for no other service: one that is down is no reason not to start.
    pub async fn start(
        config: Arc<Frozen>,
        settings: LiveSettings,
        source: DshSource,
    ) -> Result<Self, StartError> {
        let (group, metrics) = (ActorGroup::default(), Arc::new(Metrics::default()));
        let agent = Arc::new(AgentProfile::from(&*config));
        let (storage, saved_tasks) = Storage::open(&group, &config, &settings, &metrics).await?;
        let Storage { db, journal, tasks, directory, cluster, .. } = &storage;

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
        };
        let pool = Pool::of(workers.start(agent.clone(), source).await?);

        let Uploads { publisher, archiver } = storage.start_uploads(&group, &config, &metrics)?;
        let notifier = Notifier::new(config.server.allow_private_urls)?;
        let pusher = Pusher::start(
            &group,
            PushStore(db.clone()),
            notifier,
            (tasks, saved_tasks),
            metrics.clone(),
        )
        .await?;
        let files = Arc::new(PresentedFiles::new(&config.data_dir, &config.limits));
        let task_storage =
            Arc::new(TaskStorage { tasks: tasks.clone(), publisher: publisher.clone(), archiver });
        let sessions = SessionFactory {
            pool: pool.clone(),
            storage: task_storage.clone(),
            files: files.clone(),
            journal: journal.clone(),
            metrics: metrics.clone(),
        };
        let registry = Registry::start(
            &group,
            config.limits.live_sessions,
            metrics.clone(),
            move |id, registry| sessions.start(id, registry),
        );
        if let Some(cluster) = cluster.clone() {
            let (store, registry, pusher, metrics) =
                (NodeStore(db.clone()), registry.clone(), pusher.clone(), metrics.clone());
            Heartbeat { cluster, store, storage: task_storage, registry, pusher, metrics }
                .start(&group)
                .await;
        }
        registry.resume(tasks.sessions_with_unfinished_tasks().await?, active_sessions);

        let (log, data_dir) = (&storage.journal_store, config.data_dir.clone());
        let mirror = Mirror::start(
            &group,
            log.clone(),
            journal.head(),
            data_dir,
            settings.clone(),
            metrics.clone(),
        );
        exporter::start(
            &group,
            log.clone(),
            journal.head(),
            tasks.clone(),
            settings.clone(),
            metrics.clone(),
        );
        let quota =
            Quota::start(&group, config.limits.running_tasks, tasks.clone(), directory.clone());
        Ok(Self {
            config,
            settings,
            agent,
            metrics,
            group,
            storage,
            files,
            pool,
            registry,
            publisher,
            pusher,
            quota,
            mirror,
        })
    }
}
