//! One session's entries: from dsh if it has the session, or else from the journal and the mirror.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout_at};

use super::views::encode;
use crate::actors::journal::Journal;
use crate::actors::mirror::Mirror;
use crate::actors::pool::Home;
use crate::actors::worker::feed;
use crate::domain::caller::Caller;
use crate::domain::transcript::{Change, Delivery, Entry, LiveTranscript, PageInfo, ReadOnly};
use crate::dsh::Address;
use crate::dsh::event::Body;
use crate::dsh::frames::FollowItem;
use crate::ids::SessionId;
use crate::services::gateway::{GatewayError, Items, LocalGateway};
use crate::stores::LoggedSession;
use crate::text::file_name;

const PAGE_MESSAGES: u32 = 60;
/// About as many messages, with the events around them.
const PAGE_EVENTS: u32 = 300;
/// The draft is rendered whole each time, so a long one is sent less often.
const SHORTEST_PAUSE: Duration = Duration::from_millis(40);
const DRAFT_BYTES_PER_MS: usize = 250;
const STORED_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Conversations {
    pub gateway: LocalGateway,
    pub journal: Journal,
    pub mirror: Mirror,
}

/// The session that a browser asks for.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    pub session_id: SessionId,
    /// For a subagent.
    pub parent_id: Option<SessionId>,
}

impl Target {
    /// The session by which a cluster knows its node.
    pub fn claimed_session(&self) -> &SessionId {
        self.parent_id.as_ref().unwrap_or(&self.session_id)
    }

    fn address(&self) -> Address {
        let id = &self.session_id;
        self.parent_id
            .as_ref()
            .map_or_else(|| Address::session(id), |parent| Address::child(parent, id))
    }
}

impl Conversations {
    pub async fn watch(&self, caller: &Caller, target: Target) -> Result<Items, GatewayError> {
        let request = json!({ "address": target.address(), "assistantStream": true, "maxMessages": PAGE_MESSAGES });
        let following = async {
            let mut items = self.gateway.follow(caller, json!({ "request": request })).await?;
            Ok((items.next().await.transpose()?.unwrap_or_default(), items))
        };
        let why = match following.await {
            Ok((snapshot, items)) => return Ok(Box::pin(live(snapshot, items))),
            Err(GatewayError::Unavailable(_)) => ReadOnly::DshIsDown,
            Err(GatewayError::Dsh(refusal)) if refusal.code.ends_with("/not-found") => {
                ReadOnly::NotInDsh
            }
            Err(GatewayError::Forbidden(_)) => ReadOnly::NotInDsh,
            Err(error) => return Err(error),
        };
        let audience = self.gateway.require(caller, &target.session_id).await?;
        let home = self.gateway.home_for(&audience).ok();
        Ok(Box::pin(self.clone().stored(target.session_id, why, home)))
    }

    /// The page that ends before that seq.
    pub async fn history(
        &self,
        caller: &Caller,
        target: &Target,
        before: u64,
        is_stored: bool,
    ) -> Result<String, GatewayError> {
        self.gateway.require(caller, &target.session_id).await?;
        let (entries, start) = if is_stored {
            self.stored_page(&target.session_id, before).await?
        } else {
            let worker = self.gateway.worker_of(caller, &target.session_id).await?;
            let client = &worker.link.connection()?.client;
            let records =
                client.page(&target.address(), before.saturating_sub(1), PAGE_MESSAGES).await?;
            let entries = records.iter().filter_map(|record| Entry::of(&record.event)).collect();
            (entries, records.first().map_or(0, |record| record.event.seq))
        };
        Ok(encode(Change {
            opening: Some(PageInfo { start, read_only: None }),
            entries,
            ..Change::default()
        }))
    }

    /// One of the files that the event at `seq` presented, as it is now, with its name.
    pub async fn presented_file(
        &self,
        caller: &Caller,
        target: &Target,
        seq: u64,
        index: usize,
    ) -> Result<(String, File), GatewayError> {
        let link = &self.gateway.worker_of(caller, &target.session_id).await?.link;
        let event = link
            .connection()?
            .client
            .page(&target.address(), seq, 1)
            .await?
            .pop()
            .map(|record| record.event.body);
        let file = match event {
            Some(Body::Presented(presented)) => presented.files.into_iter().nth(index),
            _ => None,
        };
        let workspace = feed::header(link, target.address()).await?.cwd;
        let (file, workspace) = file
            .zip(workspace)
            .ok_or_else(|| GatewayError::BadRequest("no such file was presented".into()))?;
        let name = file_name(&file.path);
        let home =
            self.gateway.home_for(&self.gateway.require(caller, &target.session_id).await?)?;
        match home.workspace(Path::new(&workspace)).open_file(Path::new(&file.path)) {
            Ok(opened) => Ok((name, opened)),
            Err(error) => {
                Err(GatewayError::BadRequest(format!("{name} cannot be downloaded: {error}")))
            }
        }
    }

    /// It ends when dsh is back, and the browser then opens the session there.
    fn stored(
        self,
        id: SessionId,
        why: ReadOnly,
        home: Option<Arc<Home>>,
    ) -> impl Stream<Item = Result<String, GatewayError>> {
        async_stream::try_stream! {
            let journal = &self.journal;
            let logged = journal.session(&id).await?;
            if logged.is_none() && why == ReadOnly::NotInDsh {
                Err(GatewayError::NotFound(id.clone()))?;
            }
            let mut next = logged.as_ref().map_or(0, |it| it.next_seq);
            let mut transcript = LiveTranscript::new(logged.as_ref().and_then(|it| it.title.clone()));
            transcript.set_delivery(logged.as_ref().map(delivery).unwrap_or_default());
            let (entries, start) = self.stored_page(&id, next).await?;
            journal.events(&id, start..next, PAGE_EVENTS).await?.iter().for_each(|event| transcript.event(event));
            let opening = Some(PageInfo { start, read_only: Some(why) });
            yield encode(Change { opening, entries, ..transcript.take_change().unwrap_or_default() });
            while why == ReadOnly::NotInDsh || home.as_ref().is_none_or(|home| !home.is_serving()) {
                sleep(STORED_PAUSE).await;
                let Some(logged) = journal.session(&id).await? else { continue };
                transcript.set_delivery(delivery(&logged));
                let end = logged.next_seq.clamp(next, next + u64::from(PAGE_EVENTS));
                let fresh = std::mem::replace(&mut next, end)..end;
                for event in journal.events(&id, fresh.clone(), u32::MAX).await? {
                    transcript.event(&event);
                }
                let change = transcript.take_change();
                let has_changed = change.is_some();
                let mut change = change.unwrap_or_default();
                change.entries = self.with_gaps(&id, change.entries, fresh).await?;
                if has_changed || !change.entries.is_empty() {
                    yield encode(change);
                }
            }
        }
    }

    async fn with_gaps(
        &self,
        id: &SessionId,
        entries: Vec<Entry>,
        seqs: Range<u64>,
    ) -> Result<Vec<Entry>, GatewayError> {
        if seqs.is_empty() {
            return Ok(entries);
        }
        let gaps = self
            .journal
            .gaps(id, seqs)
            .await?
            .into_iter()
            .map(|(seq, missing)| Entry::gap(seq, missing));
        let mut all = Vec::from_iter(gaps.chain(entries));
        all.sort_by_key(|entry| entry.seq);
        Ok(all)
    }

    async fn stored_page(
        &self,
        id: &SessionId,
        before: u64,
    ) -> Result<(Vec<Entry>, u64), GatewayError> {
        let (entries, start) = self.stored_entries(id, before).await?;
        Ok((self.with_gaps(id, entries, start..before).await?, start))
    }

    /// The entries, and the seq at which they start. What the journal has trimmed comes from the mirror.
    async fn stored_entries(
        &self,
        session_id: &SessionId,
        before: u64,
    ) -> Result<(Vec<Entry>, u64), GatewayError> {
        let events = self.journal.events(session_id, 0..before, PAGE_EVENTS).await?;
        if let Some(first) = events.first() {
            return Ok((events.iter().filter_map(Entry::of).collect(), first.seq));
        }
        let failed = |error: &dyn std::error::Error| {
            GatewayError::Unavailable(format!("the mirror cannot be read: {error}"))
        };
        let rows = self.mirror.conversation(session_id).await;
        let mut rows = rows.map_err(|error| failed(&error))?;
        rows.retain(|row| row.seq() < before);
        // Rows without a seq cannot be paged, and come together at the end.
        let cut = rows.len().saturating_sub(PAGE_MESSAGES as usize);
        let start = rows.get(cut).filter(|_| cut > 0).map_or(0, |row| row.seq());
        Ok((rows.iter().filter(|row| row.seq() >= start).flat_map(Entry::of_row).collect(), start))
    }
}

fn delivery(session: &LoggedSession) -> Delivery {
    Delivery { silent_since: session.silent_since(), is_held_back: session.has_gap }
}

fn live(snapshot: String, mut items: Items) -> impl Stream<Item = Result<String, GatewayError>> {
    async_stream::try_stream! {
        let FollowItem::Snapshot(snapshot) = FollowItem::parse(&snapshot)? else { return };
        let start = snapshot.records.first().map_or(0, |record| record.event.seq);
        let mut transcript = LiveTranscript::from_snapshot(*snapshot);
        let opening = Some(PageInfo { start, read_only: None });
        yield encode(Change { opening, ..transcript.take_change().unwrap_or_default() });
        while let Some(first) = items.next().await {
            transcript.item(FollowItem::parse(&first?)?);
            let pause = Duration::from_millis((transcript.draft_bytes() / DRAFT_BYTES_PER_MS) as u64);
            let due = Instant::now() + pause.max(SHORTEST_PAUSE);
            while Instant::now() < due && let Ok(Some(item)) = timeout_at(due, items.next()).await {
                transcript.item(FollowItem::parse(&item?)?);
            }
            if let Some(change) = transcript.take_change() {
                yield encode(change);
            }
        }
    }
}
