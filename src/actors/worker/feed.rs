//! One `session/follow` stream, with the gap before its snapshot filled in.

use std::iter;

use futures_util::{Stream, StreamExt};
use serde_json::json;
use tracing::warn;

use super::link::{Link, Subscription};
use crate::actors::archiver::Archiver;
use crate::actors::journal::Journal;
use crate::domain::journal::{Batch, Tracing};
use crate::domain::task::{Context, Start};
use crate::dsh::event::Event;
use crate::dsh::frames::{FollowItem, Header, Snapshot};
use crate::dsh::log::CatchUp;
use crate::dsh::{Address, Client, DshError};
use crate::offload::if_large;

/// Enough to show whether a turn is open. Whatever else is needed is paged.
const SNAPSHOT_MESSAGES: u32 = 4;
const PAGE_MESSAGES: u32 = 50;
/// How many waiting items are handed over together, so that their text is merged.
const BATCH_ITEMS: usize = 512;

pub struct Follow {
    pub address: Address,
    pub start: Start,
    pub deltas: bool,
    /// Gets every event, from the first that it lacks.
    pub journal: Option<Journal>,
    /// What to make the session from, if dsh does not have it.
    pub create: Option<NewSession>,
}

pub struct NewSession {
    pub context: Context,
    pub preset: String,
    /// It may have the context's history.
    pub archiver: Option<Archiver>,
}

pub enum FeedItem {
    CaughtUp(Box<CatchUp>),
    Items(Vec<FollowItem>),
}

/// Waits for the link, and ends when the stream closes, with an error if there is a cause to name.
pub fn follow(link: Link, follow: Follow) -> impl Stream<Item = Result<FeedItem, DshError>> {
    // Boxed, so that its room is given back once the stream is open.
    let opening = Box::pin(OpenFeed::begin(link, follow));
    async_stream::try_stream! {
        let (mut feed, catch_up) = opening.await?;
        yield FeedItem::CaughtUp(catch_up);
        while let Some(items) = feed.next().await? {
            yield FeedItem::Items(items);
        }
    }
}

struct OpenFeed {
    subscription: Subscription,
    header: Header,
    journal: Option<Journal>,
}

impl OpenFeed {
    async fn begin(link: Link, follow: Follow) -> Result<(Box<Self>, Box<CatchUp>), DshError> {
        let connection = link.connected(|_, _| false).await?;
        let client = &connection.client;
        let ((subscription, mut snapshot), created) =
            match (open(&link, &follow).await, &follow.create) {
                (Err(error), Some(new)) if error.is_not_found() => {
                    let is_blank = create(client, new).await?;
                    (open(&link, &follow).await?, is_blank)
                }
                (opened, _) => (opened?, false),
            };
        link.read_log(fill_gap(client, &follow, &mut snapshot)).await?;

        let header = Header { agent: link.agent.clone(), ..snapshot.header.clone() };
        let feed = Box::new(Self { subscription, header, journal: follow.journal });
        feed.record(snapshot.records.iter().map(|record| &record.event), Tracing::Recent);
        let from = if let Start::After(position) = &follow.start { Some(position) } else { None };
        Ok((feed, Box::new(CatchUp { created, ..CatchUp::new(*snapshot, from) })))
    }

    /// The items that are waiting, once there is one.
    async fn next(&mut self) -> Result<Option<Vec<FollowItem>>, DshError> {
        let Some(first) = self.subscription.items.next().await else { return Ok(None) };
        let rest = iter::from_fn(|| self.subscription.items.try_recv().ok());
        // A stream that had opened and then fails, as when dsh stops, is only a closed stream.
        let waiting: Vec<_> = iter::once(first).chain(rest).take(BATCH_ITEMS).flatten().collect();
        let size = waiting.iter().map(String::len).sum();
        let parse = move || {
            waiting.iter().map(|item| FollowItem::parse(item)).collect::<Result<Vec<_>, _>>()
        };
        let items = if_large(size, parse).await?;
        let durable = items.iter().filter_map(FollowItem::as_event);
        for (event, why) in
            durable.clone().filter_map(|event| Some((event, event.unreadable.as_ref()?)))
        {
            let session = self.header.id.as_str();
            warn!(session, seq = event.seq, kind = event.kind, "cannot read an event: {why}");
        }
        self.record(durable, Tracing::New);
        Ok(Some(items))
    }

    fn record<'a>(&self, events: impl Iterator<Item = &'a Event>, tracing: Tracing) {
        let events: Vec<_> = events.map(|event| event.raw.clone()).collect();
        if let Some(journal) = self.journal.as_ref().filter(|_| !events.is_empty()) {
            journal.offer(Batch::new(self.header.clone(), events, tracing));
        }
    }
}

/// Returns whether it is blank.
async fn create(client: &Client, new: &NewSession) -> Result<bool, DshError> {
    let NewSession { context: context @ Context { session_id, workspace, .. }, preset, archiver } =
        new;
    if let Some(archiver) = archiver
        && let Some(history) = archiver.history(context).await
    {
        match client.import_history(session_id, workspace, history).await {
            Err(DshError::Refused(refusal)) => {
                warn!(session = session_id.as_str(), "cannot use an archived history: {refusal}");
            }
            imported => return imported.map(|()| false),
        }
    }
    client.create_session(session_id, workspace, preset).await.map(|()| true)
}

pub async fn header(link: &Link, address: Address) -> Result<Header, DshError> {
    let follow = Follow { address, start: Start::Now, deltas: false, journal: None, create: None };
    Ok(open(link, &follow).await?.1.header)
}

async fn open(link: &Link, follow: &Follow) -> Result<(Subscription, Box<Snapshot>), DshError> {
    let mut request = json!({ "address": follow.address, "maxMessages": SNAPSHOT_MESSAGES });
    if follow.deltas {
        request["assistantStream"] = true.into();
    }
    let mut subscription = link.follow(json!({ "request": request })).await?;
    let first = subscription.items.next().await.ok_or_else(|| link.down_cause())??;
    match if_large(first.len(), move || FollowItem::parse(&first)).await? {
        FollowItem::Snapshot(snapshot) => {
            link.check_header(follow.address.session_id(), &snapshot.header).await?;
            Ok((subscription, snapshot))
        }
        _ => Err(DshError::Protocol("session/follow did not begin with a snapshot".to_owned())),
    }
}

/// dsh cannot follow from a given event, so older ones are paged in, newest first.
async fn fill_gap(
    client: &Client,
    follow: &Follow,
    snapshot: &mut Snapshot,
) -> Result<(), DshError> {
    while let Some(oldest) = snapshot.records.first().map(|record| &record.event) {
        let reaches_start = match &follow.start {
            Start::Now => true,
            Start::After(position) => oldest.seq <= position.seq,
            Start::Since(time) => oldest.time < *time,
        };
        // If the journal cannot be asked it sees a gap later, which a sweep fills.
        let reaches_journal = async || match &follow.journal {
            Some(journal) => {
                !matches!(journal.log_through(&snapshot.header.id, oldest).await, Ok(None))
            }
            None => true,
        };
        if oldest.seq == 0 || (reaches_start && reaches_journal().await) {
            break;
        }
        let older = client.page(&follow.address, oldest.seq - 1, PAGE_MESSAGES).await?;
        snapshot.records.splice(..0, older);
    }
    Ok(())
}
