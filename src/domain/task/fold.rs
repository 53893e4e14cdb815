//! The task fold: which turns of a session belong to one task, and what they amount to.
//!
//! It starts at the task's baseline and skips events that it has seen, so live handling, catching
//! up after a gap and recovery after a restart are the same thing to it.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;

use super::activity::{Activity, ToolEvent};
use super::outcome::Outcome;
use super::record::REQUEST_PREFIX;
use super::text_buffer::TextBuffer;
use crate::dsh::event::{
    ApprovalAsked, Body, Event, EventType, Goal, Message, PresentedFile, Source, Splice, Usage,
};
use crate::dsh::frames::{ActiveAttempt, ChunkKind, LiveFrame, LiveKind};
use crate::dsh::log::{LogState, Queued};
use crate::dsh::request::{Ask, Question, Request};
use crate::ids::TaskId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    None,
    /// Started, and has not yet shown which messages it takes from the queue.
    Opening,
    Ours,
    Foreign,
}

/// Something that an event gives callers besides text.
#[derive(Debug)]
pub enum Note {
    Tool(ToolEvent),
    Files(Vec<PresentedFile>),
    /// A part of the answer, or a file, that the caller will lack, with the cause.
    Unreadable(String),
}

#[derive(Debug)]
pub struct TaskFold {
    pub log: LogState,
    pub turn: Turn,
    pub answer: TextBuffer,
    pub thoughts: TextBuffer,
    pub usage: Option<Usage>,
    pub activity: Activity,
    /// How our latest turn ended. A failure is final.
    pub outcome: Option<Outcome>,
    /// An active goal that one of our turns set. It opens further turns while it is armed.
    pub goal: Option<Goal>,
    /// A job of ours has just ended between turns, and dsh is about to tell the agent.
    pub job_report_due: bool,
    request_prefix: String,
    /// The request ids that a turn has taken.
    taken: HashSet<String>,
    /// The queue items in which our children, jobs and goal speak to the agent.
    /// A child's comes with its text.
    reports: BTreeMap<String, String>,
    ended_jobs: Vec<String>,
    /// The reports that a turn which is not known to be ours has taken.
    taken_reports: Vec<String>,
    /// The opening turn has taken a prompt of someone else's.
    opens_foreign: bool,
    approvals: Vec<ApprovalAsked>,
    /// The index of the next delta, while one of our model calls streams.
    next_delta: Option<u64>,
}

impl TaskFold {
    pub fn new(task_id: &TaskId, baseline: LogState, separator: &'static str) -> Self {
        Self {
            turn: if baseline.turn_open { Turn::Foreign } else { Turn::None },
            log: baseline,
            answer: TextBuffer::new(separator),
            thoughts: TextBuffer::new(separator),
            usage: None,
            activity: Activity::default(),
            outcome: None,
            goal: None,
            job_report_due: false,
            request_prefix: format!("{REQUEST_PREFIX}{task_id}:"),
            taken: HashSet::new(),
            reports: BTreeMap::new(),
            ended_jobs: Vec::new(),
            taken_reports: Vec::new(),
            opens_foreign: false,
            approvals: Vec::new(),
            next_delta: None,
        }
    }

    pub fn began(&self) -> bool {
        !self.taken.is_empty()
    }

    pub fn has_taken(&self, request_id: &str) -> bool {
        self.taken.contains(request_id)
    }

    pub fn failure(&self) -> Option<&Outcome> {
        self.outcome.as_ref().filter(|outcome| !outcome.succeeded())
    }

    pub fn queued_prompts(&self) -> impl Iterator<Item = &Queued> {
        self.log.queued().filter(|item| self.is_our_prompt(item))
    }

    pub fn queued_reports(&self) -> impl Iterator<Item = &Queued> {
        self.log.queued().filter(|item| self.reports.contains_key(&item.id))
    }

    /// Whether a further turn of ours is sure to come, or is running. Jobs may or may not end.
    pub fn expects_a_turn(&self) -> bool {
        matches!(self.turn, Turn::Ours | Turn::Opening)
            || self.job_report_due
            || self.goal.is_some()
            || self.queued_reports().next().is_some()
            || self.activity.background_children().next().is_some()
    }

    /// For when dsh has gone quiet without acting on a report.
    pub fn give_up_on_reports(&mut self) {
        self.taken_reports.extend(std::mem::take(&mut self.reports).into_values());
        self.pass_on_reports();
        self.job_report_due = false;
    }

    /// No turn of ours will read these, so the caller gets the children's own words.
    fn pass_on_reports(&mut self) {
        for text in std::mem::take(&mut self.taken_reports) {
            if self.failure().is_none() {
                self.answer.commit(&text);
            }
        }
    }

    /// Whether one of our turns is waiting for `request`. `$events` does not say whose it is.
    pub fn awaits(&self, request: &Request) -> bool {
        match &request.ask {
            Ask::Approval(approval) => self.approvals.iter().any(|asked| {
                asked.call_id == approval.call_id && asked.tool_name == approval.tool_name
            }),
            Ask::Questions { questions } => self.activity.open_calls().any(|call| {
                // Other tools ask too, such as the one that has a plan approved.
                call.name != "ask_user_question" || asks(&call.arguments, questions)
            }),
        }
    }

    pub fn event(&mut self, event: &Event) -> Option<Note> {
        if self.log.has_seen(event) {
            return None;
        }
        let removed = self.log.advance(event);
        self.follow_background(event);
        match &event.body {
            Body::TurnStart(_) => (self.turn, self.opens_foreign) = (Turn::Opening, false),
            Body::InboxSpliced(splice) => self.splice(splice, &removed),
            Body::StepStart | Body::TurnEnd(_) if self.turn == Turn::Opening => {
                let is_ours = !self.opens_foreign && !self.taken_reports.is_empty();
                self.turn = if is_ours { Turn::Ours } else { Turn::Foreign };
            }
            Body::Resumed { .. } => self.dsh_restarted(),
            // Nothing else shows whose a turn is, and the prompt would be sent again and again.
            _ if event.event_type() == Some(EventType::InboxSpliced)
                && let Some(problem) = unreadable(event) =>
            {
                self.end_turn(Outcome::failed(&problem));
            }
            _ => {}
        }
        match self.turn {
            Turn::Ours => self.taken_reports.clear(),
            Turn::Foreign => self.pass_on_reports(),
            // A workflow that runs as a job starts its children between turns.
            Turn::None
                if matches!(event.body, Body::SubagentCatalog(_))
                    && !self.activity.jobs.is_empty() =>
            {
                self.activity.start(event);
            }
            Turn::None | Turn::Opening => {}
        }
        let note = if self.turn == Turn::Ours { self.own_event(event) } else { None };
        if let Body::TurnEnd(_) = event.body {
            self.turn = Turn::None;
        }
        note
    }

    pub fn live(&mut self, frame: &LiveFrame) {
        match (frame.kind, &frame.chunk, self.next_delta) {
            (LiveKind::Start, ..) => self.resume_attempt(Some(&ActiveAttempt::default())),
            (LiveKind::Chunk, Some(chunk), Some(next)) if frame.index == next => {
                self.next_delta = Some(next + 1);
                match chunk.kind {
                    ChunkKind::TextDelta => self.answer.push(&chunk.text),
                    ChunkKind::ReasoningDelta => self.thoughts.push(&chunk.text),
                    ChunkKind::Other => {}
                }
            }
            _ => {}
        }
    }

    /// Takes over the model call that a snapshot shows under way.
    pub fn resume_attempt(&mut self, attempt: Option<&ActiveAttempt>) {
        let attempt = attempt.filter(|_| self.turn == Turn::Ours && self.failure().is_none());
        self.next_delta = attempt.map(|attempt| attempt.next_index);
        if let Some(attempt) = attempt {
            self.answer.rewrite(&attempt.joined("text-chunks"));
            self.thoughts.rewrite(&attempt.joined("reasoning-chunks"));
        }
    }

    /// What dsh never logged is not part of the conversation. But callers keep what they have seen of a
    /// model call that was cut off with dsh, since no other takes its place.
    pub fn close_attempt(&mut self, outcome: &Outcome) {
        if outcome.is_interruption() {
            self.answer.keep();
            self.thoughts.keep();
        }
        self.withdraw_attempt();
    }

    fn withdraw_attempt(&mut self) {
        self.next_delta = None;
        self.answer.rewrite("");
        self.thoughts.rewrite("");
    }

    fn own_event(&mut self, event: &Event) -> Option<Note> {
        let tool = self.activity.start(event);
        match &event.body {
            Body::AssistantMessage(reply) if self.failure().is_none() => {
                self.next_delta = None;
                self.answer.commit(&reply.message.joined("text"));
                self.thoughts.commit(&reply.message.joined("reasoning"));
                self.usage = self.usage.into_iter().chain(reply.token_usage()).reduce(Usage::plus);
            }
            Body::AssistantAttempt(_) => self.withdraw_attempt(),
            Body::ApprovalAsked(asked) => self.approvals.push(asked.clone()),
            Body::ApprovalDecided(decided) => self.approvals.retain(|asked| asked.id != decided.id),
            Body::Presented(presented) => return Some(Note::Files(presented.files.clone())),
            Body::TurnEnd(end) => {
                let outcome = Outcome::of_turn(&end.reason.clone().unwrap_or_default());
                // Any other ending disarms the goal, which the log does not show.
                if outcome.reason != "completed" {
                    self.goal = None;
                }
                self.end_turn(outcome);
            }
            _ if matches!(
                event.event_type(),
                Some(EventType::AssistantMessage | EventType::Presented)
            ) =>
            {
                return unreadable(event).map(Note::Unreadable);
            }
            _ => {}
        }
        tool.map(Note::Tool)
    }

    fn end_turn(&mut self, outcome: Outcome) {
        self.close_attempt(&outcome);
        self.approvals.clear();
        if self.failure().is_none() {
            self.outcome = Some(outcome);
        }
    }

    /// The turn, the children and the jobs all died with the process.
    fn dsh_restarted(&mut self) {
        if self.began() && (self.expects_a_turn() || !self.activity.jobs.is_empty()) {
            self.end_turn(Outcome::dsh_stopped());
        }
        (self.turn, self.activity, self.goal) = (Turn::None, Activity::default(), None);
        self.give_up_on_reports();
    }

    fn follow_background(&mut self, event: &Event) {
        match &event.body {
            Body::JobSettled(job) if self.activity.jobs.contains(&job.job_id) => {
                self.ended_jobs.push(job.job_id.clone());
                self.job_report_due |= self.turn != Turn::Ours;
            }
            Body::GoalChange(change) if self.turn == Turn::Ours || self.goal.is_some() => {
                self.goal = change.goal.clone().filter(|goal| goal.phase == "active");
            }
            _ => {}
        }
        self.activity.settle(event);
    }

    /// A turn belongs to whoever's messages it takes out of the queue.
    fn splice(&mut self, splice: &Splice, removed: &[Queued]) {
        for message in &splice.inserted {
            let Queued { id, source } = message.into();
            if self.is_our_report(message, &source) {
                let blocks =
                    message.content.iter().filter(|_| !source.sender_session_id.is_empty());
                let texts: Vec<_> =
                    blocks.map(|block| block["text"].as_str().unwrap_or_default()).collect();
                self.reports.insert(id, texts.join("\n"));
                self.job_report_due &= source.kind != "tool-jobs";
            }
        }
        for item in removed.iter().filter(|_| splice.outcome.is_none()) {
            if self.is_our_prompt(item) {
                self.taken.insert(item.source.rpc_id.clone());
                self.turn = Turn::Ours;
            } else if let Some(text) = self.reports.remove(&item.id) {
                self.taken_reports.push(text);
            } else if matches!(item.source.kind.as_str(), "user" | "schedule" | "goal") {
                self.opens_foreign = true;
            }
        }
    }

    fn is_our_prompt(&self, item: &Queued) -> bool {
        item.source.rpc_id.starts_with(&self.request_prefix)
    }

    fn is_our_report(&self, message: &Message, source: &Source) -> bool {
        match source.kind.as_str() {
            "goal" => self.goal.is_some(),
            // Only the text names the job.
            "tool-jobs" => self.ended_jobs.iter().any(|id| message.joined("text").contains(id)),
            _ => self.activity.children.iter().any(|c| c.id == source.sender_session_id),
        }
    }
}

fn unreadable(event: &Event) -> Option<String> {
    let why = event.unreadable.as_ref()?;
    Some(format!("dsh's event {} ({}) cannot be read: {why}", event.seq, event.kind))
}

fn asks(arguments: &str, questions: &[Question]) -> bool {
    #[derive(Deserialize)]
    struct Arguments {
        questions: Vec<Asked>,
    }
    #[derive(Deserialize)]
    struct Asked {
        id: String,
    }
    // Arguments that dsh could read and we cannot must not hide the question.
    serde_json::from_str(arguments).ok().is_none_or(|Arguments { questions: asked }| {
        asked.iter().map(|question| &question.id).eq(questions.iter().map(|question| &question.id))
    })
}
