//! Copies the journal into the mirror's database, at that database's pace.
//!
//! It holds one batch of the journal at a time, so an outage is lag on disk and nothing else.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;
use tracing::{info, warn};

use super::directory::Directory;
use super::group::ActorGroup;
use super::sink::{self, JournalReader};
use crate::config::{LiveSettings, Reloadable};
use crate::domain::journal::{Entry, SetAside, Sink};
use crate::domain::mirror::{Edit, MessageRow, Related, changes, stored_session_id};
use crate::dsh::event::Body;
use crate::ids::SessionId;
use crate::metrics::Metrics;
use crate::retry::PROBE_EVERY;
use crate::stores::{
    JournalError, JournalStore, MirrorDb, MirrorError, OwnedRollup, SessionChanges, Target,
};
use crate::time::Timestamp;

/// A database that has gone without closing the connection would otherwise be waited for for ever.
const TIMEOUT: Duration = Duration::from_secs(60);
const SESSIONS_PER_ERASURE: usize = 100;

impl From<JournalError> for MirrorError {
    fn from(error: JournalError) -> Self {
        Self::Failed(error.to_string())
    }
}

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
            let copier = Rc::new(Mutex::new(Copier {
                journal,
                directory,
                data_dir,
                config,
                connection: None,
            }));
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

/// Owns the copier, which is locked for a step at a time so that requests are served between two batches.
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

struct Copier {
    journal: JournalStore,
    directory: Directory,
    data_dir: PathBuf,
    config: Arc<Reloadable>,
    connection: Option<Connection>,
}

/// The mirror's database, and the journal position that its rows reflect.
struct Connection {
    db: MirrorDb,
    cursor: i64,
    /// When the database was last asked whether it is there.
    probed_at: Instant,
}

impl JournalReader for Copier {
    const SINK: Sink = Sink::Mirror;
    type Error = MirrorError;

    fn configure(&mut self, config: Arc<Reloadable>) {
        if config.mirror != self.config.mirror {
            self.connection = None;
        }
        self.config = config;
    }

    fn is_enabled(&self) -> bool {
        self.config.mirror.enabled
    }

    fn journal(&self) -> &JournalStore {
        &self.journal
    }

    async fn step(&mut self, head: i64) -> Result<i64, MirrorError> {
        let directory = self.directory.clone();
        let copy = async |connection: &mut Connection, journal: &JournalStore| {
            if connection.cursor < head {
                let batch = journal
                    .read(Sink::Mirror, connection.cursor, head, Timestamp(i64::MAX))
                    .await?;
                connection.copy((journal, &directory), &batch.entries, batch.end).await?;
                journal.save_cursor(Sink::Mirror, connection.cursor).await?;
            } else if connection.probed_at.elapsed() >= PROBE_EVERY {
                let answer = timeout(PROBE_EVERY, connection.db.ping()).await;
                answer.map_err(|_| {
                    MirrorError::Failed(format!("no answer within {PROBE_EVERY:?}"))
                })??;
                connection.probed_at = Instant::now();
            }
            for (session_id, due) in journal.deletions_due(connection.cursor).await? {
                connection.db.forget(&stored_session_id(&session_id)).await?;
                journal.settle_deletion(&session_id, due).await?;
            }
            Ok(connection.cursor)
        };
        self.with_connection(copy).await
    }
}

impl Copier {
    async fn catch_up(&mut self) -> Result<(), MirrorError> {
        if !self.is_enabled() {
            return Err(MirrorError::Failed("mirror.enabled is false".to_owned()));
        }
        let head = self.journal.head().await?;
        while self.step(head).await? < head {}
        Ok(())
    }

    /// After any failure the connection is dropped, and the next one reads the cursor anew.
    async fn with_connection<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut Connection, &JournalStore) -> Result<T, MirrorError>,
    ) -> Result<T, MirrorError> {
        let working = async {
            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let result = work(&mut connection, &self.journal).await?;
            self.connection = Some(connection);
            Ok(result)
        };
        timeout(TIMEOUT, working)
            .await
            .map_err(|_| MirrorError::Failed(format!("no answer within {TIMEOUT:?}")))?
    }

    async fn connect(&self) -> Result<Connection, MirrorError> {
        let target = Target::parse(self.config.mirror.url.expose(), &self.data_dir);
        let mut db = MirrorDb::connect(&target.map_err(MirrorError::Failed)?).await?;
        db.prepare().await?;
        db.warning().inspect(|warning| warn!("the mirror: {warning}"));
        let mut cursor = db.cursor(&self.journal.id).await?;
        if cursor > self.journal.head().await? {
            warn!(
                "the mirror is ahead of the journal, so relay.db is from a backup; going on from there"
            );
            let known = self.journal.cursor(Sink::Mirror).await?;
            db.commit(&self.journal.id, (cursor, known), Vec::new()).await?;
            cursor = known;
        }
        self.journal.save_cursor(Sink::Mirror, cursor).await?;
        info!("the mirror is connected");
        Ok(Connection { db, cursor, probed_at: Instant::now() })
    }
}

impl Connection {
    /// Commits `entries` and moves the cursor to `end`. A refused batch is halved until the entry to
    /// blame stands alone.
    async fn copy(
        &mut self,
        (journal, directory): (&JournalStore, &Directory),
        entries: &[Entry],
        end: i64,
    ) -> Result<(), MirrorError> {
        let mut pending = vec![(entries, end)];
        while let Some((entries, end)) = pending.pop() {
            let sessions = fold(journal, directory, entries).await?;
            match (self.db.commit(&journal.id, (self.cursor, end), sessions).await, entries) {
                (Err(MirrorError::Refused(problem)), [entry]) => {
                    self.skip((journal, directory), entry, end, problem).await?
                }
                (Err(MirrorError::Refused(_)), [_, _, ..]) => {
                    let (first, second) = entries.split_at(entries.len() / 2);
                    pending.extend([(second, end), (first, second[0].position - 1)]);
                    continue;
                }
                (committed, _) => committed?,
            }
            self.cursor = end;
        }
        Ok(())
    }

    /// Sets the entry aside, and still counts what it spent if the database takes that.
    async fn skip(
        &mut self,
        (journal, directory): (&JournalStore, &Directory),
        entry: &Entry,
        end: i64,
        problem: String,
    ) -> Result<(), MirrorError> {
        let Entry { header, event, .. } = entry;
        let (source, session_id) = (Sink::Mirror.name().to_owned(), header.id.clone());
        let item = format!("event {} ({}) at {}", event.seq, event.kind, Timestamp(event.time));
        journal
            .set_aside(&SetAside {
                source,
                session_id,
                item,
                problem,
                content: event.json.to_string(),
            })
            .await?;

        let mut sessions = fold(journal, directory, std::slice::from_ref(entry)).await?;
        sessions
            .iter_mut()
            .flat_map(|session| &mut session.changes)
            .for_each(|change| change.edit = Edit::Touch);
        match self.db.commit(&journal.id, (self.cursor, end), sessions).await {
            Err(MirrorError::Refused(_)) => {
                self.db.commit(&journal.id, (self.cursor, end), Vec::new()).await
            }
            committed => committed,
        }
    }
}

/// Sessions come in the order of their ids, so that two relays lock rows in the same order.
async fn fold(
    journal: &JournalStore,
    directory: &Directory,
    entries: &[Entry],
) -> Result<Vec<SessionChanges>, JournalError> {
    let calls_tools = |entry: &&Entry| matches!(entry.event.body.content(), Body::AssistantMessage(reply) if reply.message.blocks("tool-call").next().is_some());
    let replies: Vec<_> = entries.iter().filter(calls_tools).map(|entry| entry.position).collect();
    let mut early_results = journal.early_results(&replies).await?;
    let mut sessions = BTreeMap::new();
    for entry in entries {
        let related = match entry.event.body {
            Body::Compacted { .. } => Related {
                // Asked first, since the missing events may arrive between the two.
                incomplete: !journal.holds_all_before(entry).await?,
                events: journal.messages_before(entry, u32::MAX).await?,
            },
            _ => Related {
                events: early_results.remove(&entry.position).unwrap_or_default(),
                incomplete: false,
            },
        };
        let Some(change) = changes(entry, &related) else { continue };
        let session = sessions.entry(&entry.header.id).or_insert_with(|| SessionChanges {
            session_id: stored_session_id(&entry.header.id),
            parent: entry.header.delegating_session().map(stored_session_id),
            agent: entry.header.agent.clone(),
            owner: None,
            changes: Vec::new(),
        });
        session.changes.push(change);
    }
    for (id, session) in &mut sessions {
        session.owner = directory.owner_of(id).await.map_err(|error| JournalError(error.0))?;
    }
    Ok(sessions.into_values().collect())
}
