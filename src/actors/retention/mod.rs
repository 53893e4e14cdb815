//! Removes what `[retention]` no longer keeps, and erases a context or a caller.
//!
//! Each removal goes from the outside in, and ends with the row that it was found by. So one that is cut off is
//! found again, and nothing comes back from Redis or GCS.

mod contexts;
mod erase;
mod in_use;
mod place;
mod report;
mod tasks;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::Mutex;
use tracing::{info, warn};

use super::archiver::Archiver;
use super::cluster::{Cluster, ClusterError};
use super::directory::Directory;
use super::group::ActorGroup;
use super::journal::{AppendError, Journal};
use super::ledger::EventCounter;
use super::mailbox::Stopped;
use super::mirror::Mirror;
use super::pool::Pool;
use super::publisher::Publisher;
use super::registry::Registry;
use super::tasks::Tasks;
use crate::config::{Frozen, LiveSettings, Retention};
use crate::dsh::DshError;
use crate::metrics::Metrics;
use crate::offload::blocking;
use crate::stores::bundles::Bundles;
use crate::stores::files::FileStore;
use crate::stores::{
    AuditStore, JournalError, JournalStore, MirrorError, RelayDb, RewriteIf, StoreError,
};
use crate::time::Timestamp;
pub use erase::Erasure;
pub use report::Report;

/// Nothing stays for more than this share longer than its retention.
const ROUNDS_PER_RETENTION: u32 = 10;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_hours(1);

#[derive(Debug, thiserror::Error)]
enum RemovalError {
    #[error("{}", .0.0)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Journal(#[from] JournalError),
    #[error(transparent)]
    Append(#[from] AppendError),
    #[error("the mirror failed: {0}")]
    Mirror(#[from] MirrorError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Dsh(#[from] DshError),
    #[error(transparent)]
    Disk(#[from] io::Error),
    #[error(transparent)]
    Stopped(#[from] Stopped),
    #[error("it is still in use: {0}")]
    InUse(&'static str),
}

/// Why a round is made.
#[derive(Clone, Copy, PartialEq)]
pub enum Round {
    Scheduled,
    Asked,
    DryRun,
}

#[derive(Clone)]
pub struct Remover {
    pub config: Arc<Frozen>,
    pub settings: LiveSettings,
    pub db: RelayDb,
    pub files: FileStore,
    pub tasks: Tasks,
    pub directory: Directory,
    pub journal: Journal,
    pub journal_store: JournalStore,
    pub events: EventCounter,
    pub mirror: Mirror,
    pub pool: Pool,
    pub registry: Registry,
    pub publisher: Option<Publisher>,
    pub archiver: Option<Archiver>,
    pub cluster: Option<Cluster>,
    pub metrics: Arc<Metrics>,
    /// Held for a round or an erasure.
    pub searches: Arc<Mutex<Searches>>,
}

/// When all files, and all of dsh's logs, were last read. That takes as long as there is data, so it is done
/// only so often in a retention, however long that is.
#[derive(Default)]
pub struct Searches {
    files: Option<Instant>,
    uploads: Option<Instant>,
}

/// Takes no messages: the settings reach it by their channel.
struct RetentionActor;

impl Actor for RetentionActor {
    type Context = Context<Self>;
}

impl Remover {
    pub fn start(&self, group: &ActorGroup) {
        let remover = self.clone();
        self.metrics.retention_up.set(1);
        group.start_on_new_thread("retention", |ctx| {
            ctx.spawn(fut::wrap_future(remover.keep_pruning()));
            RetentionActor
        });
    }

    async fn keep_pruning(self) {
        let mut settings = self.settings.clone();
        tokio::join!(self.files.migrate_the_rest(), async {
            loop {
                let Retention { tasks, workspaces, audit } = settings.borrow_and_update().retention;
                self.prune(Round::Scheduled, Retention::default()).await;
                let shortest = [tasks, workspaces, audit].into_iter().flatten().map(|it| *it).min();
                let pause = shortest.map_or(LONGEST_PAUSE, |it| it / ROUNDS_PER_RETENTION);
                tokio::select! {
                    Ok(()) = settings.changed() => {}
                    () = tokio::time::sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)) => {}
                }
            }
        });
    }

    /// The settings fill in the times that are not `given`.
    pub async fn prune(&self, round: Round, given: Retention) -> Report {
        let mut searches = self.searches.lock().await;
        let Retention { tasks, workspaces, audit } = given.or(self.settings.borrow().retention);
        let (now, is_dry_run, mut report) =
            (Timestamp::now(), round == Round::DryRun, Report::default());
        let is_due = |last: &mut Option<Instant>, retention: Duration| {
            let is_old = last.is_none_or(|last| last.elapsed() >= retention / ROUNDS_PER_RETENTION);
            let is_due = is_old || round != Round::Scheduled;
            *last = (is_due && !is_dry_run).then(Instant::now).or(*last);
            is_due
        };
        let mut outcomes = Vec::new();
        if let Some(retention) = workspaces {
            let before = now.minus(*retention);
            outcomes.push(("contexts", self.prune_contexts(before, is_dry_run, &mut report).await));
            if !is_dry_run && is_due(&mut searches.uploads, *retention) {
                outcomes.push(("uploads", self.prune_uploads(before, &mut report).await));
            }
        }
        let ended_before = tasks.map(|retention| now.minus(*retention));
        if let Some(before) = ended_before {
            outcomes.push(("tasks", self.prune_tasks(before, is_dry_run, &mut report).await));
        }
        if tasks
            .map_or(round != Round::Scheduled, |retention| is_due(&mut searches.files, *retention))
        {
            let dry_run = is_dry_run.then(|| ended_before.unwrap_or_default());
            let by_hash = self.files.remove_all_unused(dry_run).await;
            for removed in [by_hash, self.files.remove_unused_folders(is_dry_run).await] {
                outcomes
                    .push(("files", removed.map(|it| report.add_files(it)).map_err(Into::into)));
            }
        }
        if let Some(retention) = audit {
            let removed =
                AuditStore(self.db.clone()).remove_before(now.minus(*retention), is_dry_run).await;
            outcomes.push((
                "audit entries",
                removed.map(|it| report.audit_entries = it).map_err(Into::into),
            ));
        }
        if !is_dry_run {
            let bundles = Bundles::new(&self.config.data_dir);
            blocking(move || bundles.remove_expired()).await;
            let rewrite =
                if round == Round::Asked { RewriteIf::Needed } else { RewriteIf::WorthIt };
            let shrunk = self.db.give_back_space(rewrite).await.map(drop);
            outcomes.push(("free pages", shrunk.map_err(Into::into)));
        }
        for (what, error) in outcomes.into_iter().filter_map(|(what, it)| Some((what, it.err()?))) {
            report.add_problem(format!("cannot remove {what}: {error}"));
        }
        if !is_dry_run {
            self.metrics.retention_up.set(report.problems.is_empty().into());
            self.count(&report);
        }
        report
    }

    fn count(&self, report: &Report) {
        let Report { tasks, contexts, files, audit_entries, bytes, .. } = *report;
        let counts =
            [("tasks", tasks), ("contexts", contexts), ("files", files), ("audit", audit_entries)];
        for (kind, count) in counts {
            self.metrics.removed.get_or_create(&[("kind", kind)]).inc_by(count);
        }
        if counts.iter().any(|(_, count)| *count > 0) {
            info!(tasks, contexts, files, audit_entries, bytes, "removed");
        }
        for problem in &report.problems {
            warn!("{problem}");
            self.metrics.last_errors.record("retention", problem);
        }
    }

    /// A node whose contexts were released must not delete what is now another's.
    async fn confirm_claims(&self) -> Result<(), RemovalError> {
        match &self.cluster {
            Some(cluster) => Ok(cluster.confirm().await?),
            None => Ok(()),
        }
    }
}
