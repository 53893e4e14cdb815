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
    if known.is_none() {
        known = journal.log_with_gap_in(&session.session_id, &events).await?;
    }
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

/// A session's first event comes within milliseconds of its creation. Of a fork it is only known that it began after
/// its mark, which can have the time of the last inherited event.
fn estimate_header(session: &Summary, events: &[Event]) -> Header {
    let ends_inheritance = |event: &&Event| matches!(event.body, Body::Resumed { is_fork: true });
    let fork_point = events.iter().rfind(ends_inheritance);
    Header {
        id: session.session_id.clone(),
        created_at: match fork_point {
            Some(mark) => mark.time.saturating_add(1),
            None => events.first().map_or(0, |event| event.time),
        },
        cwd: session.cwd.clone(),
        parent_session: session.parent_session_id.clone(),
        origin: session.origin.clone(),
        is_seeded: fork_point.is_some(),
        delegation_depth: None,
        agent: Default::default(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::Stores;

    /// A history that was imported an hour after its last event, with the header that dsh has and the estimated one.
    fn imported_history() -> (Vec<Event>, Header, Header) {
        let event = |(seq, kind): (usize, &str)| {
            let event =
                json!({"type": kind, "seq": seq, "time": 1000, "data": {"inherited": true}});
            serde_json::from_str(&event.to_string()).unwrap()
        };
        let events =
            Vec::from_iter(["a", "b", "session/end-seed"].into_iter().enumerate().map(event));
        let listed =
            json!({"sessionId": "s", "updatedAt": 1000, "running": false, "agentAvailable": false});
        let estimate = estimate_header(&serde_json::from_value(listed).unwrap(), &events);
        (events, Header { created_at: 3_601_000, ..estimate.clone() }, estimate)
    }

    fn batch(header: &Header, events: &[Event]) -> Batch {
        Batch::new(header.clone(), events.iter().map(|it| it.raw.clone()).collect(), Tracing::New)
    }

    #[actix::test]
    async fn a_forks_header_takes_over_its_estimated_log() {
        let (stores, (events, real, estimate)) = (Stores::open().await, imported_history());
        assert!(events.iter().all(|inherited| inherited.time < estimate.created_at));
        let paged = Batch { estimated: true, ..batch(&estimate, &events) };
        assert_eq!(stores.journal.append(vec![paged]).await.unwrap(), 3);

        assert_eq!(stores.journal.append(vec![batch(&real, &events[1..])]).await.unwrap(), 0);
        let (header, estimated) =
            stores.journal.log_through(&real.id, &events[2]).await.unwrap().unwrap();
        assert_eq!((header.created_at, estimated), (real.created_at, false));
    }

    #[actix::test]
    async fn a_log_that_lacks_its_start_is_found_by_its_events() {
        let (stores, (events, real, _)) = (Stores::open().await, imported_history());
        stores.journal.append(vec![batch(&real, &events[1..])]).await.unwrap();
        let find = async |events| stores.journal.log_with_gap_in(&real.id, events).await.unwrap();
        assert_eq!(find(&events).await.unwrap().0.created_at, real.created_at);
        assert!(find(&events[..1]).await.is_none());
    }
}
