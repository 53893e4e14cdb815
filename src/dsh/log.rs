//! Where a reader stands in a session's log, and how it finds its place again after a gap.

use serde::{Deserialize, Serialize};

use super::event::{Body, Event, InboxTarget, Message, Source, Splice};
use super::frames::{ActiveAttempt, Snapshot};

/// The last event read. After a crash dsh reuses sequence numbers, so `seq` alone is not enough.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub created_at: i64,
    pub seq: u64,
    pub time: i64,
    pub kind: String,
}

impl Position {
    pub fn at(created_at: i64, event: &Event) -> Self {
        Self { created_at, seq: event.seq, time: event.time, kind: event.kind.clone() }
    }
}

/// A message waiting in dsh's queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Queued {
    pub id: String,
    pub source: Source,
}

impl From<&Message> for Queued {
    fn from(message: &Message) -> Self {
        Self { id: message.id.clone().unwrap_or_default(), source: message.sender() }
    }
}

/// What must be known about a session at one point of its log to make sense of what follows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogState {
    pub position: Option<Position>,
    pub created_at: i64,
    pub turn_open: bool,
    next_turn: Vec<Queued>,
    next_step: Vec<Queued>,
}

impl LogState {
    pub fn queued(&self) -> impl Iterator<Item = &Queued> {
        self.next_turn.iter().chain(&self.next_step)
    }

    pub fn has_seen(&self, event: &Event) -> bool {
        self.position.as_ref().is_some_and(|position| event.seq <= position.seq)
    }

    /// Moves past `event`, and returns the messages that it took out of dsh's queue.
    pub fn advance(&mut self, event: &Event) -> Vec<Queued> {
        self.position = Some(Position::at(self.created_at, event));
        self.turn_open = shows_turn_open(event).unwrap_or(self.turn_open);
        match &event.body {
            Body::InboxSpliced(splice) => self.splice(splice),
            _ => Vec::new(),
        }
    }

    fn splice(&mut self, splice: &Splice) -> Vec<Queued> {
        let queue = match splice.target {
            InboxTarget::NextTurn => &mut self.next_turn,
            InboxTarget::NextStep => &mut self.next_step,
        };
        let inserted = splice.inserted.iter().map(Queued::from);
        let removed = queue.splice(splice.range_in(queue.len()), inserted).collect();
        queue.shrink_to_fit();
        removed
    }
}

fn shows_turn_open(event: &Event) -> Option<bool> {
    match event.body {
        Body::TurnEnd(_) | Body::Resumed { .. } => Some(false),
        Body::TurnStart(_) | Body::StepStart | Body::StepEnd => Some(true),
        Body::AssistantMessage(_) | Body::ToolCall(_) | Body::ToolResult(_) => Some(true),
        _ => None,
    }
}

/// Everything between a reader's position and the present.
#[derive(Clone, Debug)]
pub struct CatchUp {
    /// In order, and may begin before the position.
    pub events: Vec<Event>,
    /// The position is no longer in the log: dsh crashed before it reached the disk.
    pub branched: bool,
    pub state: LogState,
    pub attempt: Option<ActiveAttempt>,
    pub cwd: String,
    /// dsh did not have the session, so it has just been made.
    pub created: bool,
}

impl CatchUp {
    /// The snapshot's records must reach back to `from`, unless the log is shorter than that.
    pub fn new(snapshot: Snapshot, from: Option<&Position>) -> Self {
        let created_at = snapshot.header.created_at;
        let events: Vec<_> = snapshot.records.into_iter().map(|record| record.event).collect();
        let holds = |from: &Position| {
            let same_seq = events.iter().find(|event| event.seq == from.seq);
            same_seq.is_some_and(|event| Position::at(created_at, event) == *from)
        };
        let inbox = snapshot.projections.values.inbox;
        let state = LogState {
            position: events.last().map(|event| Position::at(created_at, event)),
            created_at,
            turn_open: events.iter().rev().find_map(shows_turn_open).unwrap_or(false),
            next_turn: inbox.next_turn.iter().map(Queued::from).collect(),
            next_step: inbox.next_step.iter().map(Queued::from).collect(),
        };
        let branched = from.is_some_and(|from| !holds(from));
        let attempt = snapshot.assistant_stream.active_attempt;
        let cwd = snapshot.header.cwd.unwrap_or_default();
        Self { events, branched, state, attempt, cwd, created: false }
    }
}
