//! The state of this node's parts, once a second.

use std::time::Duration;

use serde::Serialize;

use super::{Console, keep_looking};
use crate::actors::gateway::mux::Items;
use crate::config::{Frozen, Reloadable, Role};
use crate::domain::journal::Sink;
use crate::domain::trace::Destination;
use crate::dsh::SUPPORTED_VERSION;
use crate::gateway::GatewayError;
use crate::metrics::LastError;
use crate::time::Timestamp;

const PAUSE: Duration = Duration::from_secs(1);

#[derive(Serialize)]
struct Health {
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
    lags: Vec<(i64, &'static str)>,
    last_error: Option<LastError>,
}

impl Console {
    pub fn health(self) -> Result<Items, GatewayError> {
        if !self.caller.has(Role::Admin) {
            return Err(GatewayError::Forbidden("health needs a token with the role admin".into()));
        }
        Ok(keep_looking(PAUSE, async move || {
            let (config, metrics) =
                (self.settings.borrow().clone(), &self.gateway.services().metrics);
            let mut parts = vec![
                self.dsh_part(&self.gateway.services().config),
                self.store_part(&self.gateway.services().config).await,
            ];
            parts.extend([
                self.mirror_part(&config),
                self.exporter_part(&config),
                self.journal_part(&config),
            ]);
            parts.extend(self.cluster_part());
            let (events, tokens) = (metrics.journal_events.get(), metrics.journal_tokens.get());
            Ok(Some(Health { at: Timestamp::now(), parts, events, tokens }))
        }))
    }

    fn part(
        &self,
        name: &'static str,
        sources: &[&str],
        is_up: Option<bool>,
        about: String,
    ) -> Part {
        let troubles = sources
            .iter()
            .filter_map(|source| self.gateway.services().metrics.last_errors.last(source));
        Part {
            name,
            is_up,
            about,
            lags: Vec::new(),
            last_error: troubles.max_by_key(|trouble| trouble.at),
        }
    }

    fn dsh_part(&self, config: &Frozen) -> Part {
        let services = self.gateway.services();
        let about = match (config.dsh.enabled, config.dsh.url.is_empty()) {
            (false, _) => "dsh.enabled is false, so sessions come by webhook alone.".to_owned(),
            (_, true) => format!("{SUPPORTED_VERSION}, launched by the relay"),
            (_, false) => format!("{SUPPORTED_VERSION}, attached"),
        };
        let is_up = config.dsh.enabled.then(|| services.dsh.connection().is_ok());
        Part {
            lags: vec![(services.metrics.journal_gaps.get(), "sessions with missing events")],
            ..self.part("dsh", &["dsh"], is_up, about)
        }
    }

    async fn store_part(&self, config: &Frozen) -> Part {
        let services = self.gateway.services();
        let mut lag = services.tasks.lag() as i64;
        let mut is_up = lag == 0;
        if let Some(publisher) = &services.publisher {
            (is_up, lag) = (is_up && publisher.last_error().is_none(), lag + publisher.lag().await);
        }
        let about = config.tasks.store.name().to_owned();
        Part {
            lags: vec![(lag, "tasks to write")],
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
        let waiting = |name| {
            self.gateway.services().metrics.spans_waiting.get_or_create(&[("sink", name)]).get()
        };
        let lags = vec![
            self.lag(Sink::Traces),
            (sources.iter().copied().map(waiting).sum(), "spans to send"),
        ];
        sources.push(Sink::Traces.name());
        let is_up =
            config.exports_traces().then(|| sources.iter().all(|source| self.is_up(source)));
        Part { lags, ..self.part("Exporter", &sources, is_up, about) }
    }

    fn journal_part(&self, config: &Reloadable) -> Part {
        let metrics = &self.gateway.services().metrics;
        let (used, limit) = (metrics.journal_bytes.get().cast_unsigned(), config.journal.max_bytes);
        let about = format!("{} of {}", indicatif::HumanBytes(used), indicatif::HumanBytes(limit));
        let is_up = Some(!config.journal.is_full(used));
        Part {
            lags: vec![(metrics.set_aside.get(), "items at /admin/set-aside")],
            ..self.part("Journal", &["journal"], is_up, about)
        }
    }

    fn cluster_part(&self) -> Option<Part> {
        let services = self.gateway.services();
        let cluster = services.cluster.as_ref()?;
        let down =
            cluster.nodes().iter().filter(|(_, node, is_up)| !is_up && !node.released).count();
        let (is_up, about) = (
            Some(services.metrics.cluster_up.get() == 1),
            format!("This is node {}", cluster.id()),
        );
        Some(Part {
            lags: vec![(down as i64, "nodes down")],
            ..self.part("Cluster", &["cluster"], is_up, about)
        })
    }

    fn is_up(&self, sink: &'static str) -> bool {
        self.gateway.services().metrics.sink_up.get_or_create(&[("sink", sink)]).get() == 1
    }

    fn lag(&self, sink: Sink) -> (i64, &'static str) {
        let services = self.gateway.services();
        (
            (*services.journal.head.borrow() - services.metrics.sink_cursor(sink).get()).max(0),
            "events behind",
        )
    }
}
