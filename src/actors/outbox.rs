//! A session's way out to the store and to its callers.
//!
//! Steps take effect in order, and each waits for the write before it. So nobody hears of a state
//! that is not stored, and a subscriber's snapshot meets its first update exactly, while the session
//! itself never waits. What piles up is what arrives during one write or one packing.
//!
//! It is a task of its own, so its subscribers outlive a restart of the session.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::Services;
use super::stream::Inlet;
use crate::a2a::{A2aError, TaskState};
use crate::domain::task::{Admission, TaskRecord, Update};
use crate::ids::TaskId;
use crate::stores::{StoreError, Write, Written};

/// Someone who has asked something of a task.
pub struct Listener {
    /// Gets the task as it is when `sink` begins to get its updates.
    pub opened: oneshot::Sender<Result<Arc<TaskRecord>, Rejection>>,
    pub sink: Option<Sink>,
    pub until: Until,
}

pub enum Sink {
    Stream(Inlet),
    /// Gets only the task at the end.
    Waiter(oneshot::Sender<Arc<TaskRecord>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// Also stops when the task asks for input.
    Interrupted,
    Terminal,
}

impl Until {
    pub fn is_met_by(self, state: TaskState) -> bool {
        state.is_terminal() || (self == Self::Interrupted && !state.is_active())
    }
}

#[derive(Debug)]
pub enum Rejection {
    Error(A2aError),
    /// The session has no such unfinished task. The store now has the last word on it.
    NotLive,
    RepeatedMessage,
}

pub enum Step {
    Save(Arc<TaskRecord>, Option<oneshot::Sender<Result<(), StoreError>>>),
    /// The sender learns whether the message was stored.
    Admit(Admission, Listener, oneshot::Sender<bool>),
    Attach(Arc<TaskRecord>, Option<Update>, Listener),
    Reject(Listener, Rejection),
    Publish(TaskId, Update),
    /// Packs the task's workspace, so that its archive is on disk before anyone hears of its end.
    Archive(Box<TaskRecord>),
    /// Says when everything before it is done.
    Flush(oneshot::Sender<()>),
    DropSubscribers,
}

/// Boxed, since a channel holds room for 32 even while it is empty.
#[derive(Clone)]
pub struct Outbox(mpsc::UnboundedSender<Box<Step>>);

impl Outbox {
    pub fn start(services: Services) -> Self {
        let (sender, mut receiver) = mpsc::unbounded_channel::<Box<Step>>();
        actix::spawn(async move {
            let mut courier = Courier { services, subscribers: Vec::new() };
            while let Some(step) = receiver.recv().await {
                courier.take(*step).await;
                if receiver.is_empty() {
                    courier.deliver();
                }
            }
        });
        Self(sender)
    }

    pub fn push(&self, step: Step) {
        let _ = self.0.send(Box::new(step));
    }

    pub fn flushed(&self) -> oneshot::Receiver<()> {
        let (done, flushed) = oneshot::channel();
        self.push(Step::Flush(done));
        flushed
    }
}

struct Subscriber {
    task_id: TaskId,
    sink: Sink,
    until: Until,
    /// Plugin style: the turns of earlier messages, of which this subscriber hears nothing.
    turns_ahead: usize,
    undelivered: Vec<Update>,
}

struct Courier {
    services: Services,
    subscribers: Vec<Subscriber>,
}

impl Courier {
    /// The futures of slow steps are boxed, or their room would be part of every idle session.
    async fn take(&mut self, step: Step) {
        match step {
            Step::Save(record, done) => {
                let saved = Box::pin(self.write(Write { record, message: None })).await;
                done.map(|done| done.send(saved.map(drop)));
            }
            Step::Admit(Admission { record, key, turns_ahead }, listener, done) => {
                let written =
                    Box::pin(self.admit(Write { record: record.clone(), message: Some(key) }))
                        .await;
                let _ = done.send(matches!(written, Ok(Written::Done)));
                match written {
                    Ok(Written::Done) => self.attach(record, None, listener, turns_ahead),
                    Ok(Written::RepeatedMessage) => listener.reject(Rejection::RepeatedMessage),
                    Ok(Written::Overtaken) => listener.reject(Rejection::NotLive),
                    Err(error) => listener.reject(Rejection::Error(error.into())),
                }
            }
            Step::Attach(record, backlog, listener) => self.attach(record, backlog, listener, 0),
            Step::Reject(listener, rejection) => listener.reject(rejection),
            Step::Publish(task_id, update) => self.publish(&task_id, &update),
            Step::Archive(record) => {
                self.deliver();
                if let Some(archiver) = &self.services.archiver {
                    Box::pin(archiver.pack(&record.context, &record.tenant, &record.task.id)).await;
                }
            }
            Step::Flush(done) => drop(done.send(())),
            Step::DropSubscribers => {
                self.deliver();
                self.subscribers.clear();
            }
        }
    }

    async fn admit(&mut self, write: Write) -> Result<Written, StoreError> {
        self.deliver();
        if let Some(publisher) = &self.services.publisher {
            publisher.accept(&write.record).await?;
        }
        self.write(write).await
    }

    async fn write(&mut self, write: Write) -> Result<Written, StoreError> {
        self.deliver();
        self.services.tasks.write(write).await
    }

    fn attach(
        &mut self,
        record: Arc<TaskRecord>,
        backlog: Option<Update>,
        listener: Listener,
        turns_ahead: usize,
    ) {
        let Listener { opened, sink, until } = listener;
        self.subscribers.retain(|subscriber| match &subscriber.sink {
            Sink::Stream(inlet) => inlet.is_open(),
            Sink::Waiter(waiter) => !waiter.is_closed(),
        });
        if let Some(sink) = sink {
            let (task_id, undelivered) = (record.task.id.clone(), backlog.into_iter().collect());
            self.subscribers.push(Subscriber { task_id, sink, until, turns_ahead, undelivered });
        }
        let _ = opened.send(Ok(record));
    }

    fn publish(&mut self, task_id: &TaskId, update: &Update) {
        let change = if let Update::State(change) = update { Some(change) } else { None };
        let state = change.map(|change| change.record.task.status.state);
        if let Some(state) = state.filter(|state| state.is_terminal()) {
            self.services.metrics.tasks_ended.get_or_create(&[("state", state.label())]).inc();
        }
        let hears_and_is_done = |subscriber: &mut Subscriber| {
            if subscriber.task_id != *task_id {
                return false;
            }
            if subscriber.turns_ahead > 0 && !state.is_some_and(TaskState::is_terminal) {
                subscriber.turns_ahead -=
                    usize::from(change.is_some_and(|change| change.ends_turn));
                return false;
            }
            if let Sink::Stream(_) = subscriber.sink {
                subscriber.undelivered.push(update.clone());
            }
            state.is_some_and(|state| subscriber.until.is_met_by(state))
        };
        for done in self.subscribers.extract_if(.., hears_and_is_done) {
            match (done.sink, change) {
                (Sink::Stream(inlet), _) => inlet.deliver(done.undelivered, true),
                (Sink::Waiter(waiter), Some(change)) => drop(waiter.send(change.record.clone())),
                (Sink::Waiter(_), None) => {}
            }
        }
    }

    fn deliver(&mut self) {
        for subscriber in self.subscribers.iter_mut().filter(|s| !s.undelivered.is_empty()) {
            if let Sink::Stream(inlet) = &subscriber.sink {
                inlet.deliver(std::mem::take(&mut subscriber.undelivered), false);
            }
        }
    }
}

impl Listener {
    pub fn reject(self, rejection: Rejection) {
        let _ = self.opened.send(Err(rejection));
    }
}
