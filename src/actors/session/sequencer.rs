//! Puts a session's writes and its updates to callers in one order.
//!
//! Each step waits for the write before it. So nobody learns of a state that is not stored, and a
//! subscriber's snapshot meets its first update exactly, while the session itself never waits. What piles
//! up is what arrives during one write or one packing.
//!
//! It is a task of its own, so its subscribers outlive a restart of the session.

use std::sync::Arc;

use futures_channel::mpsc;
use futures_util::StreamExt;
use tokio::sync::oneshot;

use super::subscribers::{Listener, Rejection, Subscribers};
use crate::actors::archiver::Archiver;
use crate::actors::pool::Lease;
use crate::actors::publisher::Publisher;
use crate::actors::tasks::Tasks;
use crate::domain::task::{Admission, TaskRecord, Update};
use crate::dsh::DshError;
use crate::ids::TaskId;
use crate::metrics::Metrics;
use crate::stores::workspace::Workspace;
use crate::stores::{StoreError, Write, Written};

pub enum Step {
    Save(Arc<TaskRecord>, Option<oneshot::Sender<Result<(), StoreError>>>),
    /// The sender learns whether the message was stored.
    Admit(Admission, Listener, oneshot::Sender<bool>),
    Attach(Arc<TaskRecord>, Option<Update>, Listener),
    Reject(Listener, Rejection),
    Publish(TaskId, Update),
    /// Packs the task's workspace, so that its archive is on disk before anyone learns of its end.
    /// A launched dsh is asked for the history.
    Archive(Box<TaskRecord>, Workspace, Option<Result<Lease, DshError>>),
    /// Says when everything before it is done.
    Flush(oneshot::Sender<()>),
    DropSubscribers,
}

/// Where a session's tasks and workspace are kept.
pub struct TaskStorage {
    pub tasks: Tasks,
    /// With a task store in Redis or GCS.
    pub publisher: Option<Publisher>,
    pub archiver: Option<Archiver>,
}

/// A session's channels are those of `futures`. One of tokio's holds room for 32 items even while it is empty.
pub struct Sequencer(mpsc::UnboundedSender<Box<Step>>);

impl Sequencer {
    pub fn start(storage: Arc<TaskStorage>, metrics: Arc<Metrics>) -> Self {
        let (sender, mut receiver) = mpsc::unbounded::<Box<Step>>();
        actix::spawn(async move {
            let mut executor = Executor { storage, metrics, subscribers: Subscribers::default() };
            while let Some(step) = receiver.next().await {
                executor.take(*step).await;
                while let Ok(step) = receiver.try_recv() {
                    executor.take(*step).await;
                }
                executor.subscribers.flush();
            }
        });
        Self(sender)
    }

    pub fn push(&self, step: Step) {
        let _ = self.0.unbounded_send(Box::new(step));
    }

    pub fn flushed(&self) -> oneshot::Receiver<()> {
        let (done, flushed) = oneshot::channel();
        self.push(Step::Flush(done));
        flushed
    }
}

struct Executor {
    storage: Arc<TaskStorage>,
    metrics: Arc<Metrics>,
    subscribers: Subscribers,
}

impl Executor {
    /// The futures of slow steps are boxed, or their room would be part of every idle session.
    async fn take(&mut self, step: Step) {
        match step {
            Step::Save(record, done) => {
                let saved = Box::pin(self.write(Write { record, message: None })).await;
                done.map(|done| done.send(saved.map(drop)));
            }
            Step::Admit(Admission { record, key, turns_ahead }, listener, done) => {
                let written =
                    Box::pin(self.write(Write { record: record.clone(), message: Some(key) }))
                        .await;
                let _ = done.send(matches!(written, Ok(Written::Done)));
                match written {
                    Ok(Written::Done) => self.subscribers.add(record, None, listener, turns_ahead),
                    Ok(Written::RepeatedMessage) => listener.reject(Rejection::RepeatedMessage),
                    Ok(Written::Overtaken) => listener.reject(Rejection::NotLive),
                    Err(error) => listener.reject(Rejection::Error(error.into())),
                }
            }
            Step::Attach(record, backlog, listener) => {
                self.subscribers.add(record, backlog, listener, 0)
            }
            Step::Reject(listener, rejection) => listener.reject(rejection),
            Step::Publish(task_id, update) => {
                if let Update::State(change) = &update
                    && let state = change.record.task.status.state
                    && state.is_terminal()
                {
                    self.metrics.tasks_ended.get_or_create(&[("state", state.label())]).inc();
                    let labels = [
                        ("agent", change.record.context.agent.to_string()),
                        ("state", state.label().into()),
                    ];
                    self.metrics.agent_tasks_ended.get_or_create(&labels).inc();
                }
                self.subscribers.publish(&task_id, &update);
            }
            Step::Archive(record, workspace, lease) => {
                self.subscribers.flush();
                if let Some(archiver) = &self.storage.archiver {
                    let connection = lease.clone().map(|lease| lease?.link.connection());
                    let client = connection.map(|connection| Ok(connection?.client.clone()));
                    let TaskRecord { context, tenant, task, .. } = &*record;
                    Box::pin(archiver.pack((context, workspace), tenant, &task.id, client)).await;
                }
            }
            Step::Flush(done) => drop(done.send(())),
            Step::DropSubscribers => self.subscribers.close(),
        }
    }

    async fn write(&mut self, write: Write) -> Result<Written, StoreError> {
        self.subscribers.flush();
        if let Some(publisher) = self.storage.publisher.as_ref().filter(|_| write.message.is_some())
        {
            publisher.accept(&write.record).await?;
        }
        self.storage.tasks.write(write).await
    }
}
