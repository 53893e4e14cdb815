//! The state of this node's parts: for probes, for Prometheus and for the console.

use std::sync::Arc;

use serde::Serialize;

use super::body_memory::BodyMemory;
use crate::actors::cluster::Cluster;
use crate::actors::journal::Journal;
use crate::actors::pool::Pool;
use crate::actors::publisher::Publisher;
use crate::actors::tasks::Tasks;
use crate::config::{Frozen, LiveSettings, Reloadable, Retention};
use crate::domain::journal::Sink;
use crate::domain::trace::Destination;
use crate::domain::usage::Row;
use crate::dsh::SUPPORTED_VERSION;
use crate::metrics::{LastError, Metrics};
use crate::stores::disk::Disk;
use crate::time::Timestamp;

#[derive(Clone)]
pub struct Health {
    pub config: Arc<Frozen>,
    pub settings: LiveSettings,
    pub pool: Pool,
    pub tasks: Tasks,
    pub publisher: Option<Publisher>,
    pub journal: Journal,
    pub cluster: Option<Cluster>,
    pub body_memory: Arc<BodyMemory>,
    pub metrics: Arc<Metrics>,
}

/// Why the relay cannot take a task. It names what is down, and leaves the cause to the log.
#[derive(Debug, thiserror::Error)]
pub enum NotReady {
    #[error("the link to dsh is down")]
    Dsh,
    #[error("the task store is not taking writes")]
    TaskStore,
    #[error("the remote task store is not taking writes")]
    RemoteStore,
}

#[derive(Serialize)]
pub struct Report {
    at: Timestamp,
    parts: Vec<Part>,
    /// Since the relay's start.
    events: u64,
    tokens: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Part {
    name: &'static str,
    /// `None` for a part that is switched off.
    is_up: Option<bool>,
    about: String,
    /// Each count with what it counts.
    lags: Vec<(i64, String)>,
    last_error: Option<LastError>,
}

impl Health {
    pub fn readiness(&self) -> Result<(), NotReady> {
        let is_down =
            |publisher: &Publisher| publisher.keeps_content() && publisher.outage().is_some();
        if self.is_dsh_up() == Some(false) {
            Err(NotReady::Dsh)
        } else if self.tasks.lag() > 0 {
            Err(NotReady::TaskStore)
        } else if self.publisher.as_ref().is_some_and(is_down) {
            Err(NotReady::RemoteStore)
        } else {
            Ok(())
        }
    }

    /// What is wrong, and keeps no task from running. Anyone may read these, so they name no cause.
    pub fn warnings(&self) -> Vec<&'static str> {
        let settings = self.settings.borrow().clone();
        let has_failed = |part: Part| part.is_up == Some(false) && part.last_error.is_some();
        [
            (self.disk().is_some_and(Disk::is_full), "the disk is full"),
            (self.journal.refusal().is_some(), "the journal takes no events"),
            (has_failed(self.mirror_part(&settings)), "the mirror is down"),
            (has_failed(self.exporter_part(&settings)), "the trace export is down"),
        ]
        .into_iter()
        .filter_map(|(holds, warning)| holds.then_some(warning))
        .collect()
    }

    fn disk(&self) -> Option<Disk> {
        Disk::of(&self.config.data_dir).ok()
    }

    /// In the OpenMetrics text format.
    pub async fn metrics(&self, usage: &[Row]) -> String {
        for (sink, enabled) in Sink::all(&self.settings.borrow()) {
            self.metrics.measure_lag(sink, enabled, *self.journal.head().borrow());
        }
        if let Some(disk) = self.disk() {
            self.metrics.disk_free_bytes.set(disk.free_bytes.try_into().unwrap_or(i64::MAX));
            self.metrics.disk_up.set((!disk.is_full()).into());
        }
        self.metrics.body_memory_bytes.set(self.body_memory.bytes_in_use() as i64);
        self.metrics.dsh_up.set((self.is_dsh_up() == Some(true)).into());
        for homes in self.pool.all() {
            let is_up = homes.check().is_ok();
            self.metrics
                .agent_up
                .get_or_create(&[("agent", homes.agent.id.to_string())])
                .set(is_up.into());
        }
        if let Some(publisher) = &self.publisher {
            self.metrics.remote_store_lag_tasks.set(publisher.lag().await);
        }
        self.metrics.render(usage)
    }

    pub async fn report(&self) -> Report {
        let settings = self.settings.borrow().clone();
        let mut parts = vec![
            self.dsh_part(),
            self.store_part().await,
            self.mirror_part(&settings),
            self.exporter_part(&settings),
            self.journal_part(&settings),
        ];
        parts.extend(
            self.disk().map(|disk| self.part("Disk", &[], Some(!disk.is_full()), disk.to_string())),
        );
        parts.push(self.retention_part(&settings));
        parts.extend(self.cluster_part());
        let (events, tokens) =
            (self.metrics.journal_events.get(), self.metrics.journal_tokens.get());
        Report { at: Timestamp::now(), parts, events, tokens }
    }

    /// `None` for a relay without dsh.
    fn is_dsh_up(&self) -> Option<bool> {
        self.config.dsh.enabled.then(|| self.pool.all().all(|homes| homes.check().is_ok()))
    }

    fn part(
        &self,
        name: &'static str,
        sources: &[&str],
        is_up: Option<bool>,
        about: String,
    ) -> Part {
        let errors = sources.iter().filter_map(|source| self.metrics.last_errors.last(source));
        Part {
            name,
            is_up,
            about,
            lags: Vec::new(),
            last_error: errors.max_by_key(|error| error.at),
        }
    }

    fn dsh_part(&self) -> Part {
        let about = match (self.config.dsh.enabled, self.config.dsh.url.is_empty()) {
            (false, _) => "dsh.enabled is false, so sessions come by webhook alone.".to_owned(),
            (_, true) => format!("{SUPPORTED_VERSION}, launched by the relay"),
            (_, false) => format!("{SUPPORTED_VERSION}, attached"),
        };
        let is_up = self.is_dsh_up();
        self.part("dsh", &["dsh"], is_up, about)
    }

    async fn store_part(&self) -> Part {
        let mut lag = self.tasks.lag() as i64;
        let mut is_up = lag == 0;
        if let Some(publisher) = &self.publisher {
            (is_up, lag) = (
                is_up && publisher.outage().or(publisher.refusal()).is_none(),
                lag + publisher.lag().await,
            );
        }
        let about = self.config.tasks.store.name().to_owned();
        Part {
            lags: vec![counted(lag, "task", "to write")],
            ..self.part("Task store", &["tasks"], Some(is_up), about)
        }
    }

    fn mirror_part(&self, config: &Reloadable) -> Part {
        let about = match config.mirror.url.expose().split_once(':') {
            _ if !config.mirror.enabled => {
                "Set mirror.enabled to copy conversations into SQL.".to_owned()
            }
            Some((scheme, _)) => format!("A {scheme} database"),
            None => "SQLite, in mirror.db".to_owned(),
        };
        let sink = Sink::Mirror;
        let is_up = config.mirror.enabled.then(|| self.is_up(sink.name()));
        Part { lags: vec![self.lag(sink)], ..self.part("Mirror", &[sink.name()], is_up, about) }
    }

    fn exporter_part(&self, config: &Reloadable) -> Part {
        let enabled =
            Destination::ALL.into_iter().filter(|destination| destination.is_enabled(config));
        let mut sources: Vec<_> = enabled.map(Destination::name).collect();
        let about = match sources.is_empty() {
            true => "Set the Langfuse keys or otlp.endpoint to trace every turn.".to_owned(),
            false => format!("Set up in [{}]", sources.join("] and [")),
        };
        let waiting = |name| self.metrics.spans_waiting.get_or_create(&[("sink", name)]).get();
        let lags = vec![
            self.lag(Sink::Traces),
            counted(sources.iter().copied().map(waiting).sum(), "span", "to send"),
        ];
        sources.push(Sink::Traces.name());
        let is_up =
            config.exports_traces().then(|| sources.iter().all(|source| self.is_up(source)));
        Part { lags, ..self.part("Exporter", &sources, is_up, about) }
    }

    fn journal_part(&self, config: &Reloadable) -> Part {
        let metrics = &self.metrics;
        let (used, limit) = (metrics.journal_bytes.get().cast_unsigned(), config.journal.max_bytes);
        let about = format!("{} of {}", indicatif::HumanBytes(used), indicatif::HumanBytes(limit));
        let is_up = Some(self.journal.refusal().is_none());
        Part {
            lags: vec![
                counted(metrics.journal_gaps.get(), "session", "with missing events"),
                counted(metrics.journal_missed_events.get(), "refused event", "to read again"),
                counted(metrics.set_aside.get(), "item", "at /admin/set-aside"),
            ],
            ..self.part("Journal", &["journal"], is_up, about)
        }
    }

    fn retention_part(&self, config: &Reloadable) -> Part {
        let Retention { tasks, workspaces, audit } = config.retention;
        let kept =
            [("tasks", tasks), ("workspaces", workspaces), ("audit entries", audit)].into_iter();
        let kept = kept.filter_map(|(what, time)| {
            Some(format!("{what} for {}", humantime::format_duration(*time?)))
        });
        let (kept, is_up) = (Vec::from_iter(kept), self.metrics.retention_up.get() == 1);
        match kept.is_empty() {
            true => self.part(
                "Retention",
                &[],
                None,
                "Set [retention] to remove what is old.".to_owned(),
            ),
            false => self.part(
                "Retention",
                &["retention"],
                Some(is_up),
                format!("Keeps {}", kept.join(", ")),
            ),
        }
    }

    fn cluster_part(&self) -> Option<Part> {
        let cluster = self.cluster.as_ref()?;
        let down =
            cluster.nodes().iter().filter(|(_, node, is_up)| !is_up && !node.released).count();
        let (is_up, about) =
            (Some(self.metrics.cluster_up.get() == 1), format!("This is node {}", cluster.id()));
        Some(Part {
            lags: vec![counted(down as i64, "node", "down")],
            ..self.part("Cluster", &["cluster"], is_up, about)
        })
    }

    fn is_up(&self, sink: &'static str) -> bool {
        self.metrics.sink_up.get_or_create(&[("sink", sink)]).get() == 1
    }

    fn lag(&self, sink: Sink) -> (i64, String) {
        let is_enabled = Sink::all(&self.settings.borrow()).contains(&(sink, true));
        counted(
            self.metrics.measure_lag(sink, is_enabled, *self.journal.head().borrow()),
            "event",
            "behind",
        )
    }
}

fn counted(count: i64, noun: &str, rest: &str) -> (i64, String) {
    (count, format!("{noun}{} {rest}", if count == 1 { "" } else { "s" }))
}
