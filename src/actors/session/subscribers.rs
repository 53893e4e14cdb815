//! Those who wait for a session's tasks, and which updates each of them gets.

use std::sync::Arc;

use tokio::sync::oneshot;

use crate::a2a::{A2aError, Answers, TaskState};
use crate::actors::stream::StreamSender;
use crate::domain::task::{TaskRecord, Update};
use crate::ids::TaskId;

/// Someone who has asked something of a task.
pub struct Listener {
    /// Gets the task as it is when `delivery` begins to get its updates.
    pub opened: oneshot::Sender<Result<Arc<TaskRecord>, Rejection>>,
    pub delivery: Option<Delivery>,
    pub until: Until,
}

/// How a listener gets the task's updates.
pub enum Delivery {
    Stream(StreamSender, Answers),
    /// Only the task at the end.
    Final(oneshot::Sender<Arc<TaskRecord>>),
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

impl Listener {
    pub fn reject(self, rejection: Rejection) {
        let _ = self.opened.send(Err(rejection));
    }
}

#[derive(Default)]
pub struct Subscribers(Vec<Subscriber>);

struct Subscriber {
    task_id: TaskId,
    delivery: Delivery,
    until: Until,
    /// Plugin style: the turns of earlier messages, of which this subscriber gets nothing.
    turns_ahead: usize,
    unsent: Vec<Update>,
}

impl Subscriber {
    fn take(&mut self, update: &Update) {
        match self.delivery {
            Delivery::Stream(_, Answers::Deltas) => self.unsent.push(update.clone()),
            Delivery::Stream(_, Answers::Whole) => self.unsent.extend(update.for_whole_answers()),
            Delivery::Final(_) => {}
        }
    }
}

impl Subscribers {
    pub fn add(
        &mut self,
        record: Arc<TaskRecord>,
        backlog: Option<Update>,
        listener: Listener,
        turns_ahead: usize,
    ) {
        let Listener { opened, delivery, until } = listener;
        self.0.retain(|subscriber| match &subscriber.delivery {
            Delivery::Stream(stream, _) => stream.is_open(),
            Delivery::Final(waiter) => !waiter.is_closed(),
        });
        if let Some(delivery) = delivery {
            let (task_id, unsent) = (record.task.id.clone(), Vec::new());
            let mut subscriber = Subscriber { task_id, delivery, until, turns_ahead, unsent };
            backlog.inspect(|update| subscriber.take(update));
            self.0.reserve_exact(1);
            self.0.push(subscriber);
        }
        let _ = opened.send(Ok(record));
    }

    /// An update that ends a subscription is sent at once. The others wait for [`Self::flush`].
    pub fn publish(&mut self, task_id: &TaskId, update: &Update) {
        let change = if let Update::State(change) = update { Some(change) } else { None };
        let state = change.map(|change| change.record.task.status.state);
        let takes_and_is_done = |subscriber: &mut Subscriber| {
            if subscriber.task_id != *task_id {
                return false;
            }
            if subscriber.turns_ahead > 0 && !state.is_some_and(TaskState::is_terminal) {
                subscriber.turns_ahead -=
                    usize::from(change.is_some_and(|change| change.ends_turn));
                return false;
            }
            subscriber.take(update);
            state.is_some_and(|state| subscriber.until.is_met_by(state))
        };
        for done in self.0.extract_if(.., takes_and_is_done) {
            match (done.delivery, change) {
                (Delivery::Stream(stream, _), _) => stream.deliver(done.unsent, true),
                (Delivery::Final(waiter), Some(change)) => drop(waiter.send(change.record.clone())),
                (Delivery::Final(_), None) => {}
            }
        }
    }

    pub fn flush(&mut self) {
        for subscriber in self.0.iter_mut().filter(|subscriber| !subscriber.unsent.is_empty()) {
            if let Delivery::Stream(stream, _) = &subscriber.delivery {
                stream.deliver(std::mem::take(&mut subscriber.unsent), false);
            }
        }
    }

    /// Ends every subscription, after what it has waiting.
    pub fn close(&mut self) {
        self.flush();
        self.0.clear();
    }
}
