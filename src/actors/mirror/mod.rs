//! The mirror's actor. It runs the copier, and serves requests between two of its steps.

mod copier;

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use actix::prelude::*;
use tokio::sync::{Mutex, watch};

use super::directory::Directory;
use super::group::ActorGroup;
use super::sink::{self, JournalReader};
use crate::config::LiveSettings;
use crate::domain::mirror::{MessageRow, stored_session_id};
use crate::ids::SessionId;
use crate::metrics::Metrics;
use crate::stores::{JournalStore, MirrorDb, MirrorError, OwnedRollup};
use copier::Copier;

const SESSIONS_PER_ERASURE: usize = 100;

/// The handle on the mirror's actor.
#[derive(Clone)]
pub struct Mirror(Addr<MirrorActor>);

impl Mirror {
    pub fn start(
        group: &ActorGroup,
        (journal, directory): (JournalStore, Directory),
        head: watch::Receiver<i64>,
        data_dir: PathBuf,
        settings: LiveSettings,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self(group.start_on_new_thread("mirror", move |ctx| {
            let config = settings.borrow().clone();
            let copier = Rc::new(Mutex::new(Copier::new(journal, directory, data_dir, config)));
            ctx.spawn(fut::wrap_future(sink::run(copier.clone(), head, settings, metrics)));
            MirrorActor(copier)
        }))
    }

    /// Archives the session's rows once the mirror has caught up with the journal. Returns the id of
    /// the history row, if there was anything to archive.
    pub async fn archive(&self, session_id: &SessionId) -> Result<Option<String>, MirrorError> {
        self.0.send(Archive(session_id.clone())).await?
    }

    /// Deletes all rows of the sessions with these stored ids. This and the next do nothing while the mirror is off.
    pub async fn erase(&self, session_ids: Vec<String>) -> Result<(), MirrorError> {
        for chunk in session_ids.chunks(SESSIONS_PER_ERASURE) {
            self.0.send(Erase(chunk.to_vec())).await??;
        }
        Ok(())
    }

    pub async fn wipe(&self) -> Result<(), MirrorError> {
        self.0.send(Wipe).await?
    }

    pub async fn owned_rollups(&self, after: String) -> Result<Vec<OwnedRollup>, MirrorError> {
        self.0.send(ReadOwnedRollups(after)).await?
    }

    /// The session's messages, oldest first. There are none while the mirror is off.
    pub async fn conversation(
        &self,
        session_id: &SessionId,
    ) -> Result<Vec<MessageRow>, MirrorError> {
        self.0.send(ReadConversation(session_id.clone())).await?
    }
}

impl From<MailboxError> for MirrorError {
    fn from(error: MailboxError) -> Self {
        Self::Failed(error.to_string())
    }
}

struct MirrorActor(Rc<Mutex<Copier>>);

impl Actor for MirrorActor {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype("Result<Option<String>, MirrorError>")]
struct Archive(SessionId);

impl Handler<Archive> for MirrorActor {
    type Result = ResponseFuture<Result<Option<String>, MirrorError>>;

    fn handle(&mut self, Archive(session_id): Archive, _: &mut Context<Self>) -> Self::Result {
        let (copier, session_id) = (self.0.clone(), stored_session_id(&session_id));
        Box::pin(async move {
            let mut copier = copier.lock().await;
            copier.catch_up().await?;
            copier
                .with_connection(async |connection, _| connection.db.archive(&session_id).await)
                .await
        })
    }
}

#[derive(Message)]
#[rtype("Result<Vec<MessageRow>, MirrorError>")]
struct ReadConversation(SessionId);

impl Handler<ReadConversation> for MirrorActor {
    type Result = ResponseFuture<Result<Vec<MessageRow>, MirrorError>>;

    fn handle(&mut self, message: ReadConversation, _: &mut Context<Self>) -> Self::Result {
        let session_id = stored_session_id(&message.0);
        self.if_enabled(async move |db| db.conversation(&session_id).await)
    }
}

#[derive(Message)]
#[rtype("Result<(), MirrorError>")]
struct Erase(Vec<String>);

impl Handler<Erase> for MirrorActor {
    type Result = ResponseFuture<Result<(), MirrorError>>;

    fn handle(&mut self, Erase(session_ids): Erase, _: &mut Context<Self>) -> Self::Result {
        self.if_enabled(async move |db| db.erase(&session_ids).await)
    }
}

#[derive(Message)]
#[rtype(result = "Result<(), MirrorError>")]
struct Wipe;

impl Handler<Wipe> for MirrorActor {
    type Result = ResponseFuture<Result<(), MirrorError>>;

    fn handle(&mut self, _: Wipe, _: &mut Context<Self>) -> Self::Result {
        self.if_enabled(async move |db| db.wipe().await)
    }
}

#[derive(Message)]
#[rtype("Result<Vec<OwnedRollup>, MirrorError>")]
struct ReadOwnedRollups(String);

impl Handler<ReadOwnedRollups> for MirrorActor {
    type Result = ResponseFuture<Result<Vec<OwnedRollup>, MirrorError>>;

    fn handle(
        &mut self,
        ReadOwnedRollups(after): ReadOwnedRollups,
        _: &mut Context<Self>,
    ) -> Self::Result {
        self.if_enabled(async move |db| db.owned_rollups(&after).await)
    }
}

impl MirrorActor {
    fn if_enabled<T: Default>(
        &self,
        work: impl AsyncFnOnce(&mut MirrorDb) -> Result<T, MirrorError> + 'static,
    ) -> ResponseFuture<Result<T, MirrorError>> {
        let copier = self.0.clone();
        Box::pin(async move {
            let mut copier = copier.lock().await;
            if !copier.is_enabled() {
                return Ok(T::default());
            }
            copier.with_connection(async |connection, _| work(&mut connection.db).await).await
        })
    }
}
