//! What `/metrics` reports.

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

/// Declares each metric once: its field, its exported name and its help text.
macro_rules! metrics {
    ($($name:ident: $kind:ty = $help:literal,)*) => {
        pub struct Metrics {
            registry: Registry,
            $(#[doc = $help] pub $name: $kind,)*
        }

        impl Default for Metrics {
            fn default() -> Self {
                let mut registry = Registry::with_prefix("dsh_relay");
                $(
                    let $name = <$kind>::default();
                    registry.register(stringify!($name), $help, $name.clone());
                )*
                Self { registry, $($name,)* }
            }
        }
    };
}

type Label = [(&'static str, &'static str); 1];

metrics! {
    dsh_up: Gauge = "1 while the link to dsh is up",
    dsh_connects: Counter = "Times that the link to dsh came up",
    dsh_restarts: Counter = "Times that a launched dsh exited unasked",
    dsh_frames: Counter = "Frames read from dsh",
    follow_overflows: Counter = "Follow streams reopened because their session fell behind",
    live_sessions: Gauge = "Session actors",
    session_panics: Counter = "Session actors restarted after a panic",
    open_streams: Gauge = "Open streams and blocking calls",
    progress_dropped: Counter = "Thought and tool updates that a stalled subscriber missed",
    tasks_ended: Family<Label, Counter> = "Tasks that ended, by state",
    task_store_writes: Counter = "Tasks written to the task store",
    task_store_errors: Counter = "Failed writes to the task store",
}

impl Metrics {
    pub fn render(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("writing to a String cannot fail");
        text
    }
}
