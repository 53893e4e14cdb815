//! What `/metrics` and the console report.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, PoisonError};

use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::domain::journal::Sink;
use crate::domain::usage::Row;
use crate::time::Timestamp;

/// Declares each metric once: its field, its exported name and its help text.
macro_rules! metrics {
    ($($name:ident: $kind:ty = $help:literal,)*) => {
        pub struct Metrics {
            registry: Registry,
            pub last_errors: LastErrors,
            $(#[doc = $help] pub $name: $kind,)*
        }

        impl Default for Metrics {
            fn default() -> Self {
                let mut registry = Registry::with_prefix("dsh_relay");
                $(
                    let $name = <$kind>::default();
                    registry.register(stringify!($name), $help, $name.clone());
                )*
                Self { registry, last_errors: LastErrors::default(), $($name,)* }
            }
        }
    };
}

type Label = [(&'static str, &'static str); 1];
type Labels<const N: usize> = [(&'static str, String); N];

metrics! {
    dsh_up: Gauge = "1 unless the dsh of some agent is out of reach",
    agent_up: Family<Labels<1>, Gauge> = "1 unless that agent's dsh is out of reach; having no worker is no outage",
    agent_tasks_ended: Family<Labels<2>, Counter> = "Tasks that ended, by agent and state",
    dsh_connects: Counter = "Times that the link to dsh came up",
    dsh_restarts: Counter = "Times that a launched dsh exited unasked, hung or failed to start",
    workers: Family<Labels<2>, Gauge> = "Launched dsh processes, by agent and state",
    worker_starts: Family<Labels<2>, Counter> = "Workers that were started, by agent and reason",
    worker_stops: Family<Labels<2>, Counter> = "Workers that have stopped, by agent and reason",
    worker_waiting: Family<Labels<1>, Gauge> = "Tasks and calls that wait for a worker of that agent",
    worker_memory_bytes: Family<Labels<1>, Gauge> = "The resident memory of that agent's workers",
    worker_sessions: Family<Labels<1>, Gauge> = "The sessions that its workers have loaded",
    sessions_parked: Counter = "Sessions that were moved out of the folder that dsh searches",
    sessions_brought_back: Counter = "Parked sessions that were needed again",
    budget_refusals: Family<Labels<1>, Counter> = "New work and model calls that were refused, by the budget that was spent",
    rule_refusals: Family<Labels<1>, Counter> = "Tool calls of that agent that a rule stopped",
    sign_in_failures: Counter = "Requests with a token that was not taken",
    audit_left_out: Counter = "Audit entries that were left out, for their rate or because relay.db took no writes",
    egress_refusals: Family<Labels<1>, Counter> = "Connections of that agent's sandboxes that the egress proxy refused",
    dsh_frames: Counter = "Frames read from dsh",
    follow_overflows: Counter = "Follow streams reopened because their session fell behind",
    live_sessions: Gauge = "Session actors",
    session_panics: Counter = "Session actors restarted after a panic",
    open_streams: Gauge = "Open streams and blocking calls",
    progress_dropped: Counter = "Thought and tool updates that a stalled subscriber missed",
    tasks_ended: Family<Label, Counter> = "Tasks that ended, by state",
    task_store_writes: Counter = "Tasks written to the task store",
    task_store_errors: Counter = "Failed writes to the task store",
    remote_store_up: Gauge = "1 unless the last write or probe of Redis or GCS failed",
    remote_store_errors: Counter = "Failed writes of tasks to Redis or GCS",
    remote_store_lag_tasks: Gauge = "Tasks whose latest state has yet to reach Redis or GCS",
    archives_waiting: Gauge = "Workspace archives that have yet to reach GCS",
    archive_errors: Counter = "Failed attempts to pack, upload or restore a workspace",
    cluster_up: Gauge = "1 while this node's claims are confirmed in Redis",
    cluster_forwards: Counter = "Requests that were passed on to another node",
    pushes_sent: Counter = "Push notifications that a receiver took",
    push_errors: Counter = "Failed attempts at a push notification",
    open_sockets: Gauge = "Open WebSockets of browsers",
    stalled_sockets: Counter = "WebSockets that were closed because their reader fell behind",
    body_memory_bytes: Gauge = "The part of limits.body_memory_bytes that is in use",
    bodies_refused: Counter = "Requests that got 429 for limits.body_memory_bytes",
    disk_free_bytes: Gauge = "The room on the data folder's disk",
    disk_up: Gauge = "1 unless the data folder's disk is full",
    retention_up: Gauge = "1 unless the last round of retention has left something that was due",
    removed: Family<Label, Counter> = "What retention and erasure have removed, by kind",
    journal_events: Counter = "Events that were new to the journal",
    journal_tokens: Counter = "Tokens of the answered model calls among those events",
    journal_refusals: Counter = "Batches that the journal could not take",
    journal_up: Gauge = "1 unless the journal refuses events, because it is full or cannot be written",
    journal_missed_events: Gauge = "Events of the relay's own dsh that the journal has refused, and has yet to read again",
    journal_bytes: Gauge = "What the journal holds, as journal.max_bytes counts it",
    journal_gaps: Gauge = "Sessions that are held back by missing events",
    set_aside: Gauge = "Items that were left out, as listed at /admin/set-aside",
    sink_up: Family<Label, Gauge> = "1 while a sink is enabled and its last step or probe worked",
    sink_errors: Family<Label, Counter> = "Failed steps of a sink",
    sink_position: Family<Label, Gauge> = "The journal position that a sink has reached",
    spans_waiting: Family<Label, Gauge> = "Finished spans that a destination has yet to take",
    sink_lag_events: Family<Label, Gauge> = "Events that an enabled sink has yet to take, with those that the journal has missed",
}

impl Metrics {
    pub fn sink_cursor(&self, sink: Sink) -> Gauge {
        self.sink_position.get_or_create_owned(&[("sink", sink.name())])
    }

    /// Worked out when it is read, since a sink that is stuck would not report it.
    pub fn measure_lag(&self, sink: Sink, enabled: bool, journal_head: i64) -> i64 {
        let behind = (journal_head - self.sink_cursor(sink).get()).max(0);
        let lag = if enabled { behind.saturating_add(self.journal_missed_events.get()) } else { 0 };
        self.sink_lag_events.get_or_create(&[("sink", sink.name())]).set(lag);
        lag
    }

    /// `usage` is the ledger's rows of this month.
    pub fn render(&self, usage: &[Row]) -> String {
        let mut text = String::new();
        encode_registry(&mut text, &of_usage(usage)).expect("writing to a String cannot fail");
        encode(&mut text, &self.registry).expect("writing to a String cannot fail");
        text
    }
}

fn of_usage(rows: &[Row]) -> Registry {
    let mut registry = Registry::with_prefix("dsh_relay_usage");
    let (calls, tokens) = <(Family<Labels<3>, Counter>, Family<Labels<4>, Counter>)>::default();
    let usd = Family::<Labels<3>, Counter<f64, AtomicU64>>::default();
    registry.register("calls", "Model calls in this UTC month", calls.clone());
    registry.register("tokens", "Their tokens, by kind", tokens.clone());
    registry.register("usd", "What they cost at the configured prices", usd.clone());
    for Row { key, amount } in rows {
        let labels = [
            ("caller", key.caller.as_stored().to_owned()),
            ("agent", key.agent.to_string()),
            ("model", key.model.clone()),
        ];
        calls.get_or_create(&labels).inc_by(amount.calls);
        amount.usd.inspect(|amount| _ = usd.get_or_create(&labels).inc_by(*amount));
        for (kind, count) in [
            ("input", amount.input_tokens),
            ("cache_read", amount.cache_read_tokens),
            ("cache_write", amount.cache_write_tokens),
            ("output", amount.output_tokens),
        ] {
            let [caller, agent, model] = labels.clone();
            tokens.get_or_create(&[caller, agent, model, ("kind", kind.to_owned())]).inc_by(count);
        }
    }
    registry
}

/// The last error of each part.
#[derive(Default)]
pub struct LastErrors(Mutex<HashMap<&'static str, LastError>>);

#[derive(Clone, serde::Serialize)]
pub struct LastError {
    pub at: Timestamp,
    pub message: String,
}

impl LastErrors {
    pub fn record(&self, part: &'static str, error: impl ToString) {
        let error = LastError { at: Timestamp::now(), message: error.to_string() };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(part, error);
    }

    pub fn last(&self, part: &str) -> Option<LastError> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(part).cloned()
    }
}
