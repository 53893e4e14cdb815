//! Reads the frames of a socket, and drops what a sandboxed dsh says of sessions that are not its own.

use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use tokio_tungstenite::tungstenite::{self, Message};
use tracing::debug;

use super::PendingRequest;
use super::socket::EVENTS;
use crate::actors::worker::scope::Scope;
use crate::dsh::frames::ServerFrame;
use crate::dsh::request::{HostItem, Request, SessionNotice};
use crate::dsh::{Client, DshError, Refusal, check_values};
use crate::json::mend_surrogates;
use crate::sandbox::MAX_NOTICE_BYTES;
use crate::text::root_cause;

/// So that a sandbox cannot fill the queue in which all its agent's notices wait for browsers.
const NOTICE_COST: usize = 32 << 10;

pub enum Incoming {
    Ready {
        client_id: String,
    },
    Asked(Box<PendingRequest>),
    Withdrawn(String),
    Session(SessionNotice, Arc<str>),
    /// Of the `session/follow` stream with that id.
    Item(u64, String),
    Ended(u64, Option<Refusal>),
    Skipped,
    /// Or any other frame without text.
    Ping,
}

pub fn read(
    socket: impl Stream<Item = tungstenite::Result<Message>> + Unpin,
    client: Client,
    scope: Option<Scope>,
) -> impl Stream<Item = Result<Incoming, DshError>> {
    async_stream::try_stream! {
        let mut socket = socket;
        while let Some(message) = socket.next().await {
            let message = message.map_err(|error| client.lost(root_cause(&error)))?;
            if let Some(scope) = &scope {
                scope.meter.charge(message.len()).await;
                check_values(message.to_text().unwrap_or_default())?;
            }
            let incoming = match &message {
                Message::Text(text) => parse(text, &client)?,
                _ => Incoming::Ping,
            };
            match &scope {
                Some(scope) if !is_own(&incoming, scope, &client).await? => yield Incoming::Skipped,
                _ => yield incoming,
            }
        }
    }
}

fn parse(text: &str, client: &Client) -> Result<Incoming, DshError> {
    let unreadable = |error: serde_json::Error| DshError::Protocol(format!("a frame: {error}"));
    let text = mend_surrogates(text);
    // The shortcut does not check an item's JSON, and those of `$events` go to browsers as they are.
    let item = ServerFrame::parse_item(&text).filter(|frame| frame.stream_id.parse() != Ok(EVENTS));
    let frame = item.map_or_else(|| ServerFrame::parse(&text), Ok).map_err(unreadable)?;
    let Ok(id) = frame.stream_id.parse() else { return Ok(Incoming::Skipped) };
    match (id, frame.value, frame.error) {
        (EVENTS, Some(json), _) => Ok(host_item(json).unwrap_or(Incoming::Skipped)),
        (EVENTS, None, Some(refusal)) => Err(DshError::Protocol(refusal.to_string())),
        (EVENTS, None, None) => Err(client.lost("it ended the $events stream")),
        (_, Some(item), _) => Ok(Incoming::Item(id, item.to_owned())),
        (_, None, refusal) => Ok(Incoming::Ended(id, refusal)),
    }
}

fn host_item(json: &str) -> Option<Incoming> {
    let item = serde_json::from_str(json)
        .inspect_err(|error| debug!(%error, "skipping an item of $events"));
    Some(match item.ok()? {
        HostItem::Ready { client_id } => Incoming::Ready { client_id },
        HostItem::Waterfall { event, event_id, agent_id, request } => {
            let request = Request::new(&event, event_id, request)?;
            Incoming::Asked(Box::new(PendingRequest {
                session_id: agent_id,
                request,
                json: json.into(),
            }))
        }
        HostItem::Cancel { event_id } => Incoming::Withdrawn(event_id),
        HostItem::Emit { event, args } => {
            Incoming::Session(SessionNotice::new(&event, &args)?, json.into())
        }
        HostItem::Other => return None,
    })
}

async fn is_own(incoming: &Incoming, scope: &Scope, client: &Client) -> Result<bool, DshError> {
    let json = match incoming {
        Incoming::Session(_, json) => json,
        Incoming::Asked(pending) => &pending.json,
        _ => return Ok(true),
    };
    scope.meter.charge(NOTICE_COST).await;
    match incoming {
        _ if json.len() > MAX_NOTICE_BYTES => Ok(false),
        Incoming::Session(SessionNotice::Added(session), _) => {
            scope.admits(&session.session_id, session.delegating_session()).await
        }
        Incoming::Session(notice, _) => scope.admits(notice.session_id(), None).await,
        Incoming::Asked(pending) if scope.admits(&pending.session_id, None).await? => Ok(true),
        // It may be of a subagent that began while the link was down.
        Incoming::Asked(pending) => {
            Box::pin(async { scope.screen(client.sessions().await?).await }).await?;
            scope.admits(&pending.session_id, None).await
        }
        _ => Ok(true),
    }
}
