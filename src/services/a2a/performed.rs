//! What an operation gives its binding.

use futures_channel::mpsc;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;

use crate::a2a::push::{PushConfig, PushConfigList};
use crate::a2a::{A2aError, StreamEvent, Task, TaskList};
use crate::actors::stream::Frame;
use crate::domain::task::StreamHeader;
use crate::ids::TaskId;
use crate::services::slots::Slot;

pub enum Performed {
    /// The operation is accepted, and its result may take long.
    Task(BoxFuture<'static, Result<Task, A2aError>>),
    List(TaskList),
    Stream(Box<Task>, OpenStream),
    PushConfig(PushConfig),
    PushConfigs(PushConfigList),
    /// The binding makes it, since its URLs depend on the request.
    ExtendedCard,
    /// A delete, or in the plugin style a get by context that found no task.
    Nothing,
}

impl Performed {
    pub(super) fn task(task: Task) -> Self {
        Self::Task(Box::pin(async { Ok(task) }))
    }
}

/// The events that follow the task with which a stream begins.
pub struct OpenStream(pub(super) Source);

pub(super) enum Source {
    /// The task was at its end from the start.
    Nothing,
    Session {
        frames: mpsc::Receiver<Frame>,
        header: StreamHeader,
        _slot: Slot,
    },
    Peer(BoxStream<'static, Result<Batch, A2aError>>),
}

/// Events that were waiting together. Without any, it is a sign of life.
#[derive(Default)]
pub struct Batch {
    pub events: Vec<StreamEvent>,
    /// The last of these is the stream's last.
    pub ends: bool,
}

impl OpenStream {
    /// `None` if the stream has had no event but its task, and there will be none. Nothing follows that, an
    /// error, or a batch that ends.
    pub async fn next(&mut self) -> Result<Option<Batch>, A2aError> {
        match &mut self.0 {
            Source::Nothing => Ok(None),
            Source::Peer(batches) => batches.next().await.transpose(),
            Source::Session { frames, header, .. } => match frames.next().await {
                Some(Frame::KeepAlive) => Ok(Some(Batch::default())),
                Some(Frame::Updates { updates, ends }) => {
                    let events =
                        updates.into_iter().map(|update| update.into_event(header)).collect();
                    Ok(Some(Batch { events, ends }))
                }
                None => Err(cut_off(&header.task_id)),
            },
        }
    }
}

/// For a stream or a blocking call that the relay ends before its task does.
pub fn cut_off(task_id: &TaskId) -> A2aError {
    A2aError::Unavailable(format!(
        "the relay is stopping or handing over, so ask for the task {task_id} again"
    ))
}
