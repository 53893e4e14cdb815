//! What is going on in a session now, and the changes that a browser is sent.

use serde::Serialize;
use serde_json::Value;

use super::entry::attachments;
use super::{Entry, markdown};
use crate::dsh::event::{Body, Event, InboxTarget, Message, Splice};
use crate::dsh::frames::{ChunkKind, FollowItem, LiveFrame, LiveKind, Snapshot};
use crate::dsh::log::CatchUp;

#[derive(Debug, Default, Serialize)]
pub struct Change {
    /// Present on a stream's first item, and on a page of history.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub opening: Option<PageInfo>,
    pub entries: Vec<Entry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<Status>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft: Option<Draft>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PageInfo {
    /// There is more history before this seq, unless it is 0.
    pub start: u64,
    pub read_only: Option<ReadOnly>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum ReadOnly {
    NotInDsh,
    DshIsDown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    title: Option<String>,
    running: bool,
    todos: Value,
    /// What people have sent that the agent has yet to read.
    queued: Vec<Queued>,
    /// A message has left the queue, and is not yet an entry.
    is_reading: bool,
    #[serde(flatten)]
    delivery: Delivery,
}

/// How the events of another dsh's session arrive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Delivery {
    /// Its turn has not ended, and nothing has come for a while.
    pub silent_since: Option<i64>,
    /// Later events wait for some that are missing.
    pub is_held_back: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Queued {
    item_id: Option<String>,
    request_id: String,
    text: String,
    attachments: Vec<Value>,
}

/// The model call under way.
#[derive(Debug, Default, Serialize)]
pub struct Draft {
    html: String,
    thought: String,
}

#[derive(Default)]
pub struct LiveTranscript {
    status: Status,
    sent_status: Option<Status>,
    next_step: Vec<Message>,
    next_turn: Vec<Message>,
    entries: Vec<Entry>,
    text: String,
    thought: String,
    draft_has_changed: bool,
}

impl LiveTranscript {
    pub fn new(title: Option<String>) -> Self {
        Self {
            status: Status { title, ..Status::default() },
            draft_has_changed: true,
            ..Self::default()
        }
    }

    pub fn from_snapshot(snapshot: Snapshot) -> Self {
        let values = snapshot.projections.values.clone();
        let CatchUp { events, state, attempt, .. } = CatchUp::new(snapshot, None);
        let attempt = attempt.unwrap_or_default();
        Self {
            status: Status {
                title: values.title,
                running: state.turn_open,
                todos: values.todos,
                is_reading: events.iter().rev().find_map(shows_reading).unwrap_or(false),
                ..Status::default()
            },
            next_step: values.inbox.next_step,
            next_turn: values.inbox.next_turn,
            entries: events.iter().filter_map(Entry::of).collect(),
            text: attempt.joined("text-chunks"),
            thought: attempt.joined("reasoning-chunks"),
            ..Self::new(None)
        }
    }

    pub fn item(&mut self, item: FollowItem) {
        match item {
            FollowItem::Live(frame) => self.live(frame),
            FollowItem::Event(event) => {
                self.event(&event);
                match event.body {
                    Body::InboxSpliced(splice) => self.splice(splice),
                    Body::AssistantMessage(_) | Body::AssistantAttempt(_) | Body::TurnEnd(_) => {
                        self.clear_draft()
                    }
                    _ => {}
                }
            }
            FollowItem::Snapshot(_) | FollowItem::Other => {}
        }
    }

    pub fn event(&mut self, event: &Event) {
        match &event.body {
            Body::Title(title) => self.status.title = Some(title.clone()),
            Body::TurnStart(_) => self.status.running = true,
            Body::TurnEnd(_) => self.status.running = false,
            Body::Todos(todos) => self.status.todos = todos.clone(),
            _ => {}
        }
        self.status.is_reading = shows_reading(event).unwrap_or(self.status.is_reading);
        self.entries.extend(Entry::of(event));
    }

    pub fn set_delivery(&mut self, delivery: Delivery) {
        self.status.delivery = delivery;
    }

    /// What each rendering of the draft costs.
    pub fn draft_bytes(&self) -> usize {
        self.text.len() + self.thought.len()
    }

    /// `None` if the browser is up to date.
    pub fn take_change(&mut self) -> Option<Change> {
        let from_people = self
            .next_step
            .iter()
            .chain(&self.next_turn)
            .filter(|message| message.sender().kind == "user");
        let queued = |message: &Message| Queued {
            item_id: message.id.clone(),
            request_id: message.sender().rpc_id,
            text: message.joined("text"),
            attachments: attachments(message),
        };
        self.status.queued = from_people.map(queued).collect();
        let is_news = self.sent_status.replace(self.status.clone()).as_ref() != Some(&self.status);
        let draft = || Draft { html: markdown::render(&self.text), thought: self.thought.clone() };
        let change = Change {
            opening: None,
            entries: std::mem::take(&mut self.entries),
            status: is_news.then(|| self.status.clone()),
            draft: std::mem::take(&mut self.draft_has_changed).then(draft),
        };
        (is_news || change.draft.is_some() || !change.entries.is_empty()).then_some(change)
    }

    fn live(&mut self, frame: LiveFrame) {
        match (frame.kind, frame.chunk) {
            (LiveKind::Start, _) => self.clear_draft(),
            (_, Some(chunk)) if chunk.kind == ChunkKind::TextDelta => {
                self.text.push_str(&chunk.text)
            }
            (_, Some(chunk)) if chunk.kind == ChunkKind::ReasoningDelta => {
                self.thought.push_str(&chunk.text)
            }
            _ => return,
        }
        self.draft_has_changed = true;
    }

    fn clear_draft(&mut self) {
        (self.text, self.thought, self.draft_has_changed) = (String::new(), String::new(), true);
    }

    fn splice(&mut self, splice: Splice) {
        let queue = match splice.target {
            InboxTarget::NextStep => &mut self.next_step,
            InboxTarget::NextTurn => &mut self.next_turn,
        };
        queue.splice(splice.range_in(queue.len()), splice.inserted);
    }
}

/// `None` for an event that does not say. dsh can take a second between these.
fn shows_reading(event: &Event) -> Option<bool> {
    match &event.body {
        Body::InboxSpliced(splice) if splice.removed_count > 0 => Some(splice.outcome.is_none()),
        Body::UserMessage(_) | Body::TurnEnd(_) | Body::Resumed { .. } => Some(false),
        _ => None,
    }
}
