//! One session's rows while a batch is folded into them.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::change::{Change, Edit};
use super::rows::{AGENT, BASELINE, CALLER, INCOMPLETE, LAST_USAGE, MessageRow, PARENT, Rollup};
use crate::dsh::event::{ToolResult, Usage};
use crate::ids::{AgentId, CallerId};
use crate::time::Timestamp;

/// The key of [`Takeover`] in a rollup's metadata.
const TAKEOVER: &str = "dsh-relay:takeover";

/// What someone else had written of a session when this journal came to it. The journal replays a
/// session from its start, and that part must not count twice.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Takeover {
    journal: String,
    /// The seq of the plugin's mark.
    #[serde(skip_serializing_if = "Option::is_none")]
    counted_seq: Option<u64>,
    /// Spending after this time is new whatever its seq, as after a crash of dsh.
    #[serde(skip_serializing_if = "Option::is_none")]
    counted_until: Option<Timestamp>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    old_keys: bool,
    /// Kept until the replay is past it.
    #[serde(skip_serializing_if = "Option::is_none")]
    closed: Option<Closed>,
    /// The time of the latest event in this rollup, for a journal that finds it closed.
    #[serde(skip_serializing_if = "Option::is_none")]
    written_until: Option<Timestamp>,
}

impl Takeover {
    fn of(rollup: &Rollup) -> Option<Self> {
        Self::deserialize(rollup.metadata.get(TAKEOVER)?).ok()
    }
}

/// How far someone else's archived or deleted rollup reaches. The plugin's have only the time of
/// their last message, so their mark and their title stand for what came after that.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Closed {
    until: Option<Timestamp>,
    mark: Option<u64>,
    title: Option<String>,
}

impl Closed {
    /// A message is known by its row instead.
    fn covers(&self, change: &Change) -> bool {
        let is_old = Some(change.time) <= self.until;
        match &change.edit {
            Edit::Title(title) => is_old || self.title.as_ref() == Some(title),
            Edit::Touch => is_old || change.spent.is_none() || Some(change.seq) <= self.mark,
            Edit::Message(_) | Edit::ToolResult(_) => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    Stored,
    Changed,
    New,
}

pub struct SessionRows {
    rollup: Rollup,
    rollup_status: Status,
    /// Whether the rollup is to be written. A new one may stay unwritten.
    rollup_touched: bool,
    takeover: Takeover,
    is_first_write: bool,
    rows: Vec<(MessageRow, Status)>,
    /// The first of `rows` with each key, and with each of dsh's ids.
    by_key: HashMap<String, usize>,
    by_logical_id: HashMap<String, usize>,
    /// Those that have had each tool call.
    by_call: HashMap<String, Vec<usize>>,
}

impl SessionRows {
    pub fn new(
        journal_id: &str,
        stored: Option<Rollup>,
        parent: Option<String>,
        now: Timestamp,
    ) -> Self {
        let rollup_status = if stored.is_some() { Status::Stored } else { Status::New };
        let mut rollup =
            stored.unwrap_or_else(|| Rollup { id: Rollup::new_id(), ..Rollup::default() });
        let known = Takeover::of(&rollup).filter(|takeover| takeover.journal == journal_id);
        let is_first_write = known.is_none();
        let takeover = known.unwrap_or_else(|| {
            let mark = rollup.mark();
            // The oldest rollups have no mark that can be used, so their last message stands in.
            let counted_until = mark.map(|_| now).or(rollup.last_message_at);
            Takeover {
                journal: journal_id.to_owned(),
                counted_seq: mark,
                counted_until,
                ..Takeover::default()
            }
        });
        rollup.metadata.entry(BASELINE).or_insert(rollup.total_tokens.into());
        rollup.metadata.extend(parent.map(|parent| (PARENT.to_owned(), parent.into())));
        Self {
            rollup,
            rollup_status,
            rollup_touched: false,
            takeover,
            is_first_write,
            rows: Vec::new(),
            by_key: HashMap::new(),
            by_logical_id: HashMap::new(),
            by_call: HashMap::new(),
        }
    }

    pub fn set_origin(&mut self, agent: &AgentId, owner: Option<&CallerId>) {
        let agent = owner.map(|_| agent.as_str()).or(agent.name());
        for (key, value) in [(AGENT, agent), (CALLER, owner.map(CallerId::as_stored))] {
            self.rollup.metadata.extend(value.map(|value| (key.to_owned(), value.into())));
        }
    }

    /// Whether this journal has yet to write the session's live rollup.
    pub fn is_first_write(&self) -> bool {
        self.is_first_write
    }

    /// Takes the session's archived and deleted rollups. This journal's own cover nothing that is
    /// still to come, since it gives each event once.
    pub fn load_closed(&mut self, rollups: Vec<Rollup>) {
        let closed = rollups.into_iter().filter_map(|rollup| {
            let writer = Takeover::of(&rollup).unwrap_or_default();
            (writer.journal != self.takeover.journal).then(|| Closed {
                until: writer.written_until.max(rollup.last_message_at),
                mark: rollup.mark(),
                title: rollup.title,
            })
        });
        self.takeover.closed = closed.max_by_key(|closed| closed.until);
    }

    /// Whether the session may have rows whose key is not the hash. Looking for them is a scan.
    pub fn may_have_old_keys(&self) -> bool {
        self.is_first_write || self.takeover.old_keys
    }

    pub fn load_old_keyed(&mut self, rows: Vec<MessageRow>) {
        self.takeover.old_keys = !rows.is_empty();
        self.load(rows);
    }

    pub fn load(&mut self, rows: Vec<MessageRow>) {
        for row in rows {
            if !self.by_key.contains_key(&row.id) {
                self.add(row, Status::Stored);
            }
        }
    }

    fn add(&mut self, row: MessageRow, status: Status) {
        self.rows.push((row, status));
        self.index(self.rows.len() - 1);
    }

    fn index(&mut self, at: usize) {
        let row = &self.rows[at].0;
        self.by_key.entry(row.id.clone()).or_insert(at);
        self.by_logical_id.entry(row.logical_id().to_owned()).or_insert(at);
        for call_id in row.calls().iter().filter_map(|call| call["id"].as_str()) {
            self.by_call.entry(call_id.to_owned()).or_default().push(at);
        }
    }

    /// The newest row that has the call.
    fn holder_of(&self, call_id: &str) -> Option<usize> {
        let places = self.by_call.get(call_id)?.iter().copied();
        let holders = places.filter(|at| self.rows[*at].0.holds_call(call_id));
        holders.max_by_key(|at| (self.rows[*at].0.recency(), *at))
    }

    pub fn holds_call(&self, call_id: &str) -> bool {
        self.holder_of(call_id).is_some()
    }

    /// Returns false for a tool result whose call is in no row.
    pub fn apply(&mut self, change: Change) -> bool {
        if self.takeover.closed.as_ref().is_some_and(|closed| closed.covers(&change)) {
            return true;
        }
        let Change { seq, time, edit, spent } = change;
        self.takeover.written_until = self.takeover.written_until.max(Some(time));
        let mut is_new = true;
        match edit {
            Edit::ToolResult(result) => return self.merge(&result),
            Edit::Message(row) if !matches!(row.kind.as_str(), "user" | "model") => {
                self.put(*row);
                return true;
            }
            Edit::Message(row) => {
                is_new = self.put(*row);
                if is_new {
                    self.takeover.closed.take_if(|closed| closed.until < Some(time));
                    self.rollup.message_count += 1;
                    self.rollup.first_message_at.get_or_insert(time);
                    self.rollup.last_message_at = self.rollup.last_message_at.max(Some(time));
                }
            }
            Edit::Title(title) => self.rollup.title = Some(title),
            Edit::Touch => {}
        }
        // Whoever wrote a row counted its usage in the same transaction.
        if let Some(usage) = spent.filter(|_| is_new && !self.was_counted(seq, time)) {
            self.spend(seq, usage);
        }
        self.rollup_touched |= is_new;
        true
    }

    fn was_counted(&self, seq: u64, time: Timestamp) -> bool {
        let Takeover { counted_seq, counted_until, .. } = self.takeover;
        counted_until.is_some_and(|until| time <= until)
            && counted_seq.is_none_or(|counted| seq <= counted)
    }

    fn spend(&mut self, seq: u64, usage: Usage) {
        let total = i64::try_from(usage.total()).unwrap_or(i64::MAX);
        self.rollup.total_tokens = self.rollup.total_tokens.saturating_add(total);
        let mark = json!({ "key": seq.to_string(), "input": usage.all_input(), "output": usage.output_tokens });
        self.rollup.metadata.insert(LAST_USAGE.to_owned(), mark);
    }

    /// Returns whether the row is new. A known one keeps its key, its results and others' metadata.
    fn put(&mut self, mut row: MessageRow) -> bool {
        let same = [self.by_key.get(&row.id), self.by_logical_id.get(row.logical_id())];
        let Some(&at) = same.into_iter().flatten().min() else {
            self.add(row, Status::New);
            return true;
        };
        let (known, status) = &mut self.rows[at];
        // A snapshot that is stored is no worse than one that lacks something.
        if known.deleted || row.metadata.contains_key(INCOMPLETE) {
            return false;
        }
        if row.kind == "utility_compressor" {
            known.metadata.shift_remove(INCOMPLETE);
        }
        for call in known.calls() {
            let outcome =
                ["result", "error"].map(|key| Some((key.to_owned(), call.get(key)?.clone())));
            if let Some(same_call) = row.call_mut(&call["id"]) {
                same_call.extend(outcome.into_iter().flatten());
            }
        }
        known.metadata.extend(row.metadata);
        known.content = row.content;
        known.thoughts = row.thoughts.or(known.thoughts.take());
        known.model = row.model.or(known.model.take());
        known.tokens = row.tokens.or(known.tokens.take());
        known.tool_calls = row.tool_calls.or(known.tool_calls.take());
        known.agent_id = row.agent_id;
        status.change();
        self.index(at);
        false
    }

    fn merge(&mut self, result: &ToolResult) -> bool {
        let Some(at) = self.holder_of(&result.call_id) else { return false };
        let (row, status) = &mut self.rows[at];
        row.merge(result);
        status.change();
        true
    }

    pub fn new_rows(&self) -> Vec<&MessageRow> {
        self.rows_that_are(Status::New)
    }

    pub fn changed_rows(&self) -> Vec<&MessageRow> {
        self.rows_that_are(Status::Changed)
    }

    fn rows_that_are(&self, wanted: Status) -> Vec<&MessageRow> {
        self.rows.iter().filter(|(_, status)| *status == wanted).map(|(row, _)| row).collect()
    }

    /// The rollup if it is to be written, and whether it is new.
    pub fn into_rollup(mut self) -> Option<(Rollup, bool)> {
        self.rollup.metadata.insert(TAKEOVER.to_owned(), json!(self.takeover));
        self.rollup_touched.then_some((self.rollup, self.rollup_status == Status::New))
    }
}

impl Status {
    fn change(&mut self) {
        if *self == Self::Stored {
            *self = Self::Changed;
        }
    }
}
