//! Writes to `relay.db` for those who do not wait for it. What arrives during one write goes into the next, and a
//! write that fails is tried again.

use std::time::Duration;

use actix::prelude::*;
use backon::Retryable;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::warn;

use super::group::ActorGroup;
use super::mailbox::ask;
use crate::retry;
use crate::stores::StoreError;

/// What waits for one write. It bounds its own size.
pub trait Batch: Default + Unpin + 'static {
    type Item: Send;
    type Store: Clone + Unpin;

    fn add(&mut self, item: Self::Item);

    async fn save(&self, store: &Self::Store) -> Result<(), StoreError>;
}

/// The handle on the actor.
pub struct BatchWriter<B: Batch>(Addr<WriterActor<B>>);

impl<B: Batch> Clone for BatchWriter<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B: Batch> BatchWriter<B> {
    pub fn start(group: &ActorGroup, name: &'static str, store: B::Store) -> Self {
        Self(group.start(name, |_| WriterActor {
            name,
            store,
            next: None,
            waiting: Vec::new(),
            is_saving: false,
        }))
    }

    pub fn add(&self, item: B::Item) {
        self.0.do_send(Command::Add(item));
    }

    /// Whether all that was added so far is on disk within that time.
    pub async fn flush(&self, patience: Duration) -> bool {
        matches!(timeout(patience, ask(&self.0, Command::Flush)).await, Ok(Ok(())))
    }
}

struct WriterActor<B: Batch> {
    name: &'static str,
    store: B::Store,
    next: Option<B>,
    /// For the end of the next write.
    waiting: Vec<oneshot::Sender<()>>,
    is_saving: bool,
}

impl<B: Batch> Actor for WriterActor<B> {
    type Context = Context<Self>;
}

impl<B: Batch> WriterActor<B> {
    fn save(&mut self, ctx: &mut Context<Self>) {
        if self.is_saving {
            return;
        }
        let waiting = std::mem::take(&mut self.waiting);
        let tell = || waiting.into_iter().for_each(|waiter| _ = waiter.send(()));
        let Some(batch) = self.next.take() else { return tell() };
        let (store, name) = (self.store.clone(), self.name);
        self.is_saving = true;
        let saving = async move {
            let retrying = (|| batch.save(&store)).retry(retry::POLICY);
            // The policy has no last attempt, so this ends only with success.
            let _ = retrying
                .notify(
                    |error, wait| warn!(retry_in = ?wait, "cannot write the {name}: {}", error.0),
                )
                .await;
            tell();
        };
        ctx.spawn(saving.into_actor(self).map(|(), writer, ctx| {
            writer.is_saving = false;
            writer.save(ctx);
        }));
    }
}

#[derive(Message)]
#[rtype("()")]
enum Command<Item> {
    Add(Item),
    Flush(oneshot::Sender<()>),
}

impl<B: Batch> Handler<Command<B::Item>> for WriterActor<B> {
    type Result = ();

    fn handle(&mut self, command: Command<B::Item>, ctx: &mut Context<Self>) {
        match command {
            Command::Add(item) => self.next.get_or_insert_default().add(item),
            Command::Flush(waiter) => {
                // Those that have given up would pile up while the disk is full.
                if self.waiting.len().is_power_of_two() {
                    self.waiting.retain(|waiter| !waiter.is_closed());
                }
                self.waiting.push(waiter);
            }
        }
        self.save(ctx);
    }
}
