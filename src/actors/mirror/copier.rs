//! Copies the journal into the mirror's database, at that database's pace.
//!
//! It holds at most two batches of the journal, so an outage is lag on disk and nothing else.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use tokio::time::timeout;
use tracing::{info, warn};

use crate::actors::directory::Directory;
use crate::actors::sink::JournalReader;
use crate::config::Reloadable;
use crate::domain::journal::{Entry, SetAside, Sink};
use crate::domain::mirror::{Edit, Related, changes, stored_session_id};
use crate::dsh::event::Body;
use crate::retry::PROBE_EVERY;
use crate::stores::{
    JournalBatch, JournalError, JournalStore, MirrorDb, MirrorError, SessionChanges, Target,
};
use crate::time::Timestamp;

/// A database that has gone without closing the connection would otherwise be waited for for ever.
const TIMEOUT: Duration = Duration::from_secs(60);
/// A step reads no more after this, since an erasure or an archive may be waiting for its end.
const STEP_TIME: Duration = Duration::from_millis(500);

impl From<JournalError> for MirrorError {
    fn from(error: JournalError) -> Self {
        Self::Failed(error.to_string())
    }
}

pub struct Copier {
    journal: JournalStore,
    directory: Directory,
    data_dir: PathBuf,
    config: Arc<Reloadable>,
    connection: Option<Connection>,
}

/// The mirror's database, and the journal position that its rows reflect.
pub struct Connection {
    pub db: MirrorDb,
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
                connection.copy_towards((journal, &directory), head).await?;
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
    pub fn new(
        journal: JournalStore,
        directory: Directory,
        data_dir: PathBuf,
        config: Arc<Reloadable>,
    ) -> Self {
        Self { journal, directory, data_dir, config, connection: None }
    }

    pub async fn catch_up(&mut self) -> Result<(), MirrorError> {
        if !self.is_enabled() {
            return Err(MirrorError::Failed("mirror.enabled is false".to_owned()));
        }
        let head = self.journal.head().await?;
        while self.step(head).await? < head {}
        Ok(())
    }

    /// After any failure the connection is dropped, and the next one reads the cursor anew.
    pub async fn with_connection<T>(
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
    /// Reads each batch while the one before is written.
    async fn copy_towards(
        &mut self,
        (journal, directory): (&JournalStore, &Directory),
        head: i64,
    ) -> Result<(), MirrorError> {
        let read = async |after| {
            let batch = journal.read(Sink::Mirror, after, head, Timestamp(i64::MAX)).await?;
            fold(journal, directory, &batch.entries).await.map(|sessions| (batch, sessions))
        };
        let (began, mut next) = (Instant::now(), Some(read(self.cursor).await));
        while let Some((JournalBatch { entries, end, .. }, sessions)) = next.transpose()? {
            let goes_on = end < head && began.elapsed() < STEP_TIME;
            let reading = OptionFuture::from(goes_on.then(|| read(end)));
            let copying = self.copy((journal, directory), (&entries, sessions), end);
            let copied;
            (copied, next) = tokio::join!(copying, reading);
            copied?;
        }
        Ok(())
    }

    /// Commits `entries` and moves the cursor to `end`. A refused batch is halved until the entry to
    /// blame stands alone.
    async fn copy(
        &mut self,
        (journal, directory): (&JournalStore, &Directory),
        (entries, folded): (&[Entry], Vec<SessionChanges>),
        end: i64,
    ) -> Result<(), MirrorError> {
        let (mut pending, mut folded) = (vec![(entries, end)], Some(folded));
        while let Some((entries, end)) = pending.pop() {
            let sessions = match folded.take() {
                Some(sessions) => sessions,
                None => fold(journal, directory, entries).await?,
            };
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
