//! What the rules ask the session actor to do. Saves, updates and admissions must take effect in
//! order, each after the save before it is done.

use std::path::PathBuf;
use std::sync::Arc;

use super::prompt::Piece;
use super::record::{Context, MessageKey, TaskRecord};
use super::update::Update;
use crate::a2a::{A2aError, Artifact};
use crate::domain::audit;
use crate::domain::repo::{Checkout, RepoRequest};
use crate::dsh::event::PresentedFile;
use crate::dsh::log::Position;
use crate::dsh::request::Verdict;
use crate::dsh::{Address, PromptMode};
use crate::ids::{SessionId, TaskId};
use crate::time::Timestamp;

#[derive(Debug)]
pub enum Effect {
    Save(Arc<TaskRecord>),
    /// Report back with `baseline_saved`.
    SaveBaseline(Arc<TaskRecord>),
    Publish {
        task_id: TaskId,
        update: Update,
    },
    /// Answers the caller whose reply to a request was being delivered.
    Replied(Result<Admission, A2aError>),
    /// Report back with `prompted`.
    Prompt(Prompt),
    /// Report back with `called`.
    Call(Call),
    /// Report back with `presented`.
    Present(Presentation),
    /// Once the saves before it are done, tell dsh that the files of these events are safe. It holds the agent's
    /// next tool call until then.
    ConfirmFiles(Vec<String>),
    /// Bring the workspace back from its archive if it is missing. Report back with `restored`.
    Restore {
        task_id: TaskId,
        context: Context,
    },
    /// Report back with `checkout_progress` and `checked_out`.
    CheckOut(Box<CheckoutOrder>),
    /// Report back with `diffed`.
    Diff(Box<DiffOrder>),
    /// Archive the workspace, before the save that follows.
    Archive(Box<TaskRecord>),
    /// Open the follow stream again, for a snapshot that is newer than everything sent so far.
    Refollow,
    /// Report back with `child_events` and `child_lost`.
    FollowChild {
        child_id: SessionId,
        address: Address,
        start: Start,
    },
    UnfollowChildren,
    Audit(Box<audit::Entry>),
    /// Cancel the turn as soon as dsh can be reached. No task is left to ask again.
    StopAbandonedTurn,
}

#[derive(Debug)]
pub enum Restored {
    Nothing,
    FromTask(TaskId),
    /// There was an archive, and it has been deleted.
    Gone(String),
    Failed(String),
}

/// Finds the context's checkout, or makes it.
#[derive(Debug)]
pub struct CheckoutOrder {
    pub task_id: TaskId,
    pub context: Context,
    pub asked: Option<RepoRequest>,
    /// For a workspace that is still empty.
    pub default: Option<RepoRequest>,
}

#[derive(Debug)]
pub struct CheckedOut {
    pub checkout: Checkout,
    /// What of the repository the agent has not got, in words.
    pub omissions: Vec<String>,
}

#[derive(Debug)]
pub struct DiffOrder {
    pub task_id: TaskId,
    pub context: Context,
    pub base_url: String,
}

#[derive(Debug)]
pub struct Diffed {
    pub artifact: Artifact,
    /// What of the workspace is not in it, in words.
    pub omissions: Vec<String>,
}

/// Where a follow stream begins.
#[derive(Clone, Debug, PartialEq)]
pub enum Start {
    Now,
    After(Position),
    /// In epoch milliseconds.
    Since(i64),
}

/// A message that is accepted as soon as it is stored. Report back with `admitted`.
#[derive(Debug)]
pub struct Admission {
    pub record: Arc<TaskRecord>,
    pub key: MessageKey,
    /// Plugin style: how many turns end before this message has its own.
    pub turns_ahead: usize,
}

#[derive(Clone, Debug)]
pub struct Prompt {
    pub request_id: String,
    pub mode: PromptMode,
    pub pieces: Vec<Piece>,
    pub workspace: PathBuf,
}

/// A call to dsh that is safe to repeat.
#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    CancelTurn,
    RemoveQueued {
        item_id: String,
    },
    InterruptChild {
        parent_id: SessionId,
        child_id: SessionId,
    },
    KillJob {
        session_id: SessionId,
        job_id: String,
    },
    PauseGoal {
        id: String,
        revision: u64,
    },
    /// Fails unless the session's goal is armed.
    ConfirmGoal,
    Answer {
        request_id: String,
        verdict: Verdict,
    },
}

#[derive(Clone, Debug)]
pub struct Presentation {
    pub task_id: TaskId,
    pub artifact_id: String,
    pub file: PresentedFile,
    pub workspace: String,
    pub base_url: String,
    pub at: Timestamp,
}
