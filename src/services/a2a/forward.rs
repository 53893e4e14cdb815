//! Has another node carry out an operation. It travels as JSON-RPC of A2A 1.0, whatever the caller spoke.

use std::io;

use futures_util::{Stream, StreamExt, TryStreamExt};
use reqwest::header::{CONTENT_TYPE, USER_AGENT};
use reqwest::{Method, Response};
use serde::de::DeserializeOwned;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use super::Call;
use super::performed::{Batch, OpenStream, Performed, Source};
use crate::a2a::{
    A2aError, Document, Operation, Part, Placeholders, SendRequest, StreamEvent, Task, Version,
    jsonrpc,
};
use crate::actors::cluster::Peer;
use crate::actors::session::Until;
use crate::config::Style;
use crate::domain::trace::{langfuse_baggage, parse_traceparent};
use crate::ids::TaskId;
use crate::services::peers::{PeerError, Peers};
use crate::stores::files::FileStore;
use crate::text::root_cause;

/// The header by which a node asks for stored files as references, since it streams them to its caller itself.
pub const BY_REFERENCE: &str = "x-relay-files-by-reference";
const EVENTS_PER_BATCH: usize = 64;

#[derive(Clone)]
pub struct Forwarder {
    pub peers: Peers,
    pub files: FileStore,
    /// All nodes have the same agents, at the same paths and in the same style.
    pub style: Style,
}

impl Forwarder {
    /// The outer error says that the node was not reached, and the inner one is its answer.
    pub async fn forward(
        &self,
        peer: &Peer,
        call: &Call,
    ) -> Result<Result<Performed, A2aError>, PeerError> {
        let Call { requester, operation, origin, client, .. } = call;
        let request = self
            .peers
            .request(peer, Method::POST, &client.endpoint.path)
            .for_version(origin.version);
        let request = request.with(|request| {
            let request = (self.files.send(request, encode(operation)))
                .header(CONTENT_TYPE, "application/json")
                .header(Version::HEADER, "1.0")
                .header(BY_REFERENCE, "1")
                .header(USER_AGENT, &client.user_agent);
            let Some(traceparent) = &origin.traceparent else { return request };
            let request = request.header("traceparent", traceparent);
            match parse_traceparent(traceparent).filter(|_| origin.is_in_langfuse) {
                Some((trace_id, _)) => request.header("baggage", langfuse_baggage(trace_id)),
                None => request,
            }
        });
        let response = request.send_as(requester).await?;
        Ok(self.read(peer.clone(), operation, response).await)
    }

    async fn read(
        &self,
        peer: Peer,
        operation: &Operation,
        response: Response,
    ) -> Result<Performed, A2aError> {
        match operation {
            Operation::SendStreaming(_) => open_stream(peer, response, Until::Interrupted).await,
            Operation::Subscribe(_) => {
                open_stream(peer, response, super::live::subscription_end(self.style)).await
            }
            Operation::Get(_) => Ok(result::<Option<Task>>(&peer, response)
                .await?
                .map_or(Performed::Nothing, Performed::task)),
            Operation::Send(_) | Operation::Cancel(_) => {
                // A node that has accepted it and has to wait sends spaces first, so it gives no length.
                let (is_complete, is_send) =
                    (response.content_length().is_some(), matches!(operation, Operation::Send(_)));
                let task = async move {
                    match is_send {
                        true => task_of(&peer, result(&peer, response).await?),
                        false => result(&peer, response).await,
                    }
                };
                if is_complete {
                    task.await.map(Performed::task)
                } else {
                    Ok(Performed::Task(Box::pin(task)))
                }
            }
            Operation::SetPush(_) | Operation::GetPush(_) => {
                result(&peer, response).await.map(Performed::PushConfig)
            }
            Operation::ListPush(_) => result(&peer, response).await.map(Performed::PushConfigs),
            Operation::DeletePush(_) => result(&peer, response).await.map(|()| Performed::Nothing),
            Operation::List(_) => result(&peer, response).await.map(Performed::List),
            Operation::ExtendedCard => Ok(Performed::ExtendedCard),
        }
    }
}

fn encode(operation: &Operation) -> Document {
    let mut placeholders = Placeholders::default();
    let mut replaced = |request: &SendRequest| {
        let mut request = request.clone();
        let files = request.message.parts.iter_mut().filter_map(Part::file_mut);
        files.for_each(|file| placeholders.replace(&TaskId::default(), file));
        request
    };
    let operation = match operation {
        Operation::Send(request) => &Operation::Send(replaced(request)),
        Operation::SendStreaming(request) => &Operation::SendStreaming(replaced(request)),
        other => other,
    };
    placeholders
        .document(serde_json::to_vec(&jsonrpc::OutgoingRequest::new(operation)).unwrap_or_default())
}

async fn result<T: DeserializeOwned>(peer: &Peer, response: Response) -> Result<T, A2aError> {
    let status = response.status().as_u16();
    decode(peer, status, &response.text().await.map_err(|error| PeerError::failed(peer, error))?)
}

fn decode<T: DeserializeOwned>(peer: &Peer, status: u16, json: &str) -> Result<T, A2aError> {
    let unreadable = |error| {
        PeerError::down(peer, format!("its answer of status {status} cannot be read: {error}"))
    };
    jsonrpc::read_response(status, json).map_err(unreadable)?
}

fn task_of(peer: &Peer, event: StreamEvent) -> Result<Task, A2aError> {
    match event {
        StreamEvent::Task(task) => Ok(task),
        _ => Err(PeerError::down(peer, "it did not answer with a task").into()),
    }
}

async fn open_stream(peer: Peer, response: Response, until: Until) -> Result<Performed, A2aError> {
    if response
        .headers()
        .get(CONTENT_TYPE)
        .is_none_or(|media_type| media_type != "text/event-stream")
    {
        let task = task_of(&peer, result(&peer, response).await?)?;
        return Ok(Performed::Stream(task.into(), OpenStream(Source::Nothing)));
    }
    let mut events = Box::pin(events(peer.clone(), response));
    let first = events
        .try_next()
        .await?
        .flatten()
        .ok_or_else(|| PeerError::down(&peer, "its stream is empty"))?;
    let batches = async_stream::try_stream! {
        let mut waiting = events.ready_chunks(EVENTS_PER_BATCH);
        while let Some(items) = waiting.next().await {
            let (events, errors): (Vec<_>, Vec<_>) = items.into_iter().partition(Result::is_ok);
            let events: Vec<_> = events.into_iter().flatten().flatten().collect();
            let ends = matches!(events.last(), Some(StreamEvent::StatusUpdate(last)) if until.is_met_by(last.status.state));
            yield Batch { events, ends };
            errors.into_iter().try_for_each(|error| error.map(drop))?;
        }
    };
    Ok(Performed::Stream(task_of(&peer, first)?.into(), OpenStream(Source::Peer(batches.boxed()))))
}

/// A relay writes each event on one line. `None` is a keep-alive.
fn events(
    peer: Peer,
    response: Response,
) -> impl Stream<Item = Result<Option<StreamEvent>, A2aError>> {
    let bytes =
        response.bytes_stream().map_err(|error| io::Error::other(root_cause(&error.without_url())));
    let mut lines = FramedRead::new(StreamReader::new(bytes), LinesCodec::new());
    async_stream::try_stream! {
        while let Some(line) = lines.try_next().await.map_err(|error| PeerError::down(&peer, error))? {
            if !line.is_empty() {
                yield line.strip_prefix("data: ").map(|json| decode(&peer, 200, json)).transpose()?;
            }
        }
    }
}
