//! Reads a session's log into the journal by paging, which does not wake its agent.

use super::feed;
use super::link::Link;
use crate::actors::journal::{AppendError, Journal};
use crate::domain::journal::{Batch, Tracing};
use crate::dsh::event::{Body, Event};
use crate::dsh::frames::{Header, Summary};
use crate::dsh::{Client, DshError};
use crate::stores::{JournalError, StoreError};

const PAGE_MESSAGES: u32 = 200;
const EVENTS_PER_APPEND: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    Dsh(#[from] DshError),
    #[error(transparent)]
    Journal(#[from] JournalError),
    #[error(transparent)]
    Refused(#[from] AppendError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Returns how many events were new.
pub async fn import(
    link: &Link,
    journal: &Journal,
    session: &Summary,
    tracing: Tracing,
) -> Result<usize, ImportError> {
    let connection = link.connection()?;
    let client = &connection.client;
    let Some(last_seq) = client.last_seq(&session.session_id).await? else { return Ok(0) };
    let newest = page(client, session, last_seq, 1).await?;
    let Some(last) = newest.last() else { return Ok(0) };
    if tracing != Tracing::All && journal.has_seen(&session.session_id, last).await? {
        return Ok(0);
    }
    // Back to an event that the journal holds, or to the start.
    let (mut events, mut known) = (newest, None);
    let paging = async {
        while let Some(oldest) = events.first() {
            known = journal.log_through(&session.session_id, oldest).await?.or(known.take());
            if oldest.seq == 0 || (known.is_some() && tracing != Tracing::All) {
                break;
            }
            events.splice(..0, page(client, session, oldest.seq - 1, PAGE_MESSAGES).await?);
        }
        Ok::<_, ImportError>(())
    };
    link.read_log(paging).await?;
    let (header, estimated) = match known {
        Some(known) => known,
        // Only a snapshot has the header, and following wakes nothing in these two cases.
        None if session.agent_available || session.is_subagent() => {
            (feed::header(link, session.address()).await?, false)
        }
        None => (estimate_header(session, &events), true),
    };
    let (header, mut new) = (Header { agent: link.agent.clone(), ..header }, 0);
    for chunk in events.chunks(EVENTS_PER_APPEND) {
        let batch = Batch {
            estimated,
            ..Batch::new(
                header.clone(),
                chunk.iter().map(|event| event.raw.clone()).collect(),
                tracing,
            )
        };
        new += journal.append(vec![batch]).await?;
    }
    Ok(new)
}

async fn page(
    client: &Client,
    session: &Summary,
    through_seq: u64,
    messages: u32,
) -> Result<Vec<Event>, DshError> {
    let records = client.page(&session.address(), through_seq, messages).await?;
    Ok(records.into_iter().map(|record| record.event).collect())
}

/// A session's first own event comes within milliseconds of its creation.
fn estimate_header(session: &Summary, events: &[Event]) -> Header {
    let ends_inheritance = |event: &&Event| matches!(event.body, Body::Resumed { is_fork: true });
    let fork_point = events.iter().rfind(ends_inheritance);
    Header {
        id: session.session_id.clone(),
        created_at: fork_point.or(events.first()).map_or(0, |event| event.time),
        cwd: session.cwd.clone(),
        parent_session: session.parent_session_id.clone(),
        origin: session.origin.clone(),
        is_seeded: fork_point.is_some(),
        delegation_depth: None,
        agent: Default::default(),
    }
}
