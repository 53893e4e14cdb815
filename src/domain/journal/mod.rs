//! What goes into the journal and what comes out of it, as data. `stores::journal` keeps it.

pub mod digest;
pub mod webhook;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::config::Reloadable;
use crate::domain::trace::Captured;
use crate::dsh::event::{Event, EventType, RawEvent};
use crate::dsh::frames::Header;
use crate::ids::SessionId;

/// A reader of the journal. The numbers are stored, as bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sink {
    Mirror = 1,
    Traces = 2,
}

impl Sink {
    /// Each sink, and whether it is enabled.
    pub fn all(config: &Reloadable) -> [(Self, bool); 2] {
        [(Self::Mirror, config.mirror.enabled), (Self::Traces, config.exports_traces())]
    }

    /// `None` if it reads all. The mirror makes no row of other types, and some of those are large.
    pub fn event_types(self) -> Option<&'static [EventType]> {
        const MIRRORED: &[EventType] = &[
            EventType::UserMessage,
            EventType::AssistantMessage,
            EventType::AssistantAttempt,
            EventType::ToolResult,
            EventType::CompactionEnd,
            EventType::Title,
            EventType::TurnEnd,
        ];
        (self == Self::Mirror).then_some(MIRRORED)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Mirror => "mirror",
            Self::Traces => "traces",
        }
    }
}

/// Events of one session, in any order, and perhaps known already.
#[derive(Clone, Debug)]
pub struct Batch {
    pub header: Header,
    /// dsh did not give the header, and it is made up from the events.
    pub estimated: bool,
    /// It comes from the relay's own dsh, and not by webhook.
    pub followed: bool,
    pub events: Vec<RawEvent>,
    pub tracing: Tracing,
    pub calls: Vec<Captured>,
}

impl Batch {
    pub fn new(header: Header, events: Vec<RawEvent>, tracing: Tracing) -> Self {
        Self { header, estimated: false, followed: true, events, tracing, calls: Vec::new() }
    }

    /// Whether `next`, a batch of the same session, can be stored as part of this one.
    pub fn is_continued_by(&self, next: &Self) -> bool {
        let kind = |batch: &Self| {
            (batch.header.created_at, batch.estimated, batch.followed, batch.tracing)
        };
        let follows =
            |(last, first): (&RawEvent, &RawEvent)| last.seq.checked_add(1) == Some(first.seq);
        kind(self) == kind(next)
            && next.calls.is_empty()
            && self.events.last().zip(next.events.first()).is_some_and(follows)
    }

    pub fn bytes(&self) -> usize {
        let requests =
            self.calls.iter().filter_map(|call| Some(call.request.payload.as_ref()?.text.len()));
        self.events.iter().map(|event| event.json.len()).chain(requests).sum()
    }
}

/// Which of a batch's events are for the trace exporter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracing {
    Never,
    /// The new ones, unless they are older than the journal: dsh-langfuse may have sent those.
    Recent,
    New,
    /// Also the known ones that were never given to the exporter.
    All,
}

/// An event as a sink reads it.
#[derive(Clone, Debug)]
pub struct Entry {
    pub position: i64,
    pub log_id: i64,
    pub header: Arc<Header>,
    pub event: Event,
}

impl Entry {
    /// A fork's log begins with a copy of its parent's events, which keep their times.
    pub fn is_inherited(&self) -> bool {
        self.header.is_seeded && self.event.time < self.header.created_at
    }
}

/// Something that was left out so that the rest could go on.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SetAside {
    /// A sink's name, or `journal` for a gap.
    pub source: String,
    pub session_id: SessionId,
    pub item: String,
    pub problem: String,
    pub content: String,
}
