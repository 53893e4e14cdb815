//! One call of `A2AService`. It is performed and encoded as over HTTP+JSON, and then turned into protobuf.

use std::net::IpAddr;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Request, Response};
use serde_json::Value;
use tonic::Status;
use tonic::body::Body;
use tonic::codec::{EncodeBody, EncodeBuf};

use crate::a2a::protobuf::{Rpc, SERVICE};
use crate::a2a::{
    A2aError, Binding, Document, Operation, Placeholders, Responder, StreamEvent, Task, Version,
};
use crate::config::Role;
use crate::http::Api;
use crate::http::auth::bearer_in;
use crate::http::body::{Bodies, Format};
use crate::http::card::Cards;
use crate::http::encoder::{Encoded, Encoder};
use crate::offload::if_large;
use crate::services::a2a::{Batch, Endpoint, OpenStream};
use crate::services::access::{Credentials, Purpose};
use crate::services::agents::{Agents, RequestHead};
use crate::services::body_memory::Reservation;
use crate::text::excerpt;

/// The metadata that picks the agent, and leaves `tenant` to pick a scope in the task store.
const AGENT_KEY: &str = "dsh-agent";
/// Of the files in one message, which is built in memory. Clients take 4 MB by default.
const INLINE_BYTES: u64 = 1 << 20;

pub struct A2aOverGrpc {
    agents: Agents,
    /// For a call that picks no agent.
    base: Arc<Endpoint>,
    bodies: Arc<Bodies>,
    cards: Arc<Cards>,
    public_url: String,
    http_port: u16,
}

impl A2aOverGrpc {
    pub fn new(api: &Api, bodies: Arc<Bodies>, cards: Arc<Cards>, http_port: u16) -> Self {
        let public_url = api.config.server.public_url.clone();
        Self {
            agents: api.start_agents(),
            base: api.base.clone(),
            bodies,
            cards,
            public_url,
            http_port,
        }
    }

    pub async fn call(
        &self,
        method: &str,
        request: Request<Incoming>,
        address: IpAddr,
    ) -> Result<Response<Body>, Status> {
        let unknown = || format!("{SERVICE} has no method {:?}", excerpt(method, 100));
        let rpc = Rpc::named(method).ok_or_else(|| Status::unimplemented(unknown()))?;
        let ((parts, body), route) = (request.into_parts(), format!("gRPC {method}"));
        let head = self.authenticate(&parts, address, &route).await?;
        let version = metadata(&parts, Version::HEADER).unwrap_or_default();
        if Version::negotiate(version)? == Some(Version::V03) {
            return Err(A2aError::VersionNotSupported(version.to_owned()).into());
        }
        let (mut params, size, memory) = self.read(&rpc, body).await?;
        let agent = match metadata(&parts, AGENT_KEY) {
            Some(agent) => Some(agent.into()),
            None => params.as_object_mut().and_then(|params| params.remove("tenant")),
        };
        let endpoint = match agent.as_ref().and_then(Value::as_str) {
            Some(id) => self.agents.find(&head.requester.caller, id)?,
            None => &self.base,
        };
        let encoder = Arc::new(Encoder {
            responder: Responder { binding: Binding::Rest, version: Version::V1 },
            client: self.agents.admit(head, endpoint, &route)?,
            keeps_references: false,
            max_inline_bytes: Some(INLINE_BYTES),
        });
        let operation = if_large(size, move || Operation::decode(rpc.method, Version::V1, params));
        let documents = match encoder.perform((operation.await?, memory), &self.cards).await? {
            Encoded::Ready(document) => stream::iter([Ok(document)]).boxed(),
            Encoded::Pending(result) => stream::iter([Ok(result.await?)]).boxed(),
            Encoded::Stream(first, rest) => events(*first, rest, encoder.clone()),
        };
        Ok(respond(documents, rpc, encoder))
    }

    async fn authenticate(
        &self,
        parts: &Parts,
        address: IpAddr,
        route: &str,
    ) -> Result<RequestHead, Status> {
        // Files are fetched over HTTP.
        let url = match (self.public_url.as_str(), parts.uri.host()) {
            ("", None | Some("0.0.0.0")) => format!("http://127.0.0.1:{}", self.http_port),
            ("", Some(host)) => format!("http://{host}:{}", self.http_port),
            (public, _) => public.to_owned(),
        };
        let credentials =
            Credentials::Token(metadata(parts, "authorization").and_then(bearer_in), url);
        let (address, route) = (Some(address), Box::new(|| route.to_owned()));
        let purpose = Purpose { role: Role::Client, agent: None, route, address };
        Ok(RequestHead {
            requester: self.agents.access.authenticate(credentials, purpose).await?,
            user_agent: metadata(parts, "user-agent").unwrap_or_default().to_owned(),
            traceparent: metadata(parts, "traceparent").map(str::to_owned),
            baggage: metadata(parts, "baggage").unwrap_or_default().to_owned(),
            address,
        })
    }

    /// The params, and the size of their message. tonic's reader would bypass the memory budget.
    async fn read(&self, rpc: &Rpc, body: Incoming) -> Result<(Value, usize, Reservation), Status> {
        let (bodies, chunks) = (&self.bodies, body.into_data_stream());
        let reading = bodies.read_chunks(chunks, 0, Format::Protobuf, bodies.limit);
        let (mut message, mut memory) = reading.await.map_err(A2aError::from)?;
        // A message begins with whether it is compressed, and its length.
        match (message.try_get_u8(), message.try_get_u32()) {
            (Ok(0), Ok(length)) if length as usize == message.len() => {}
            (Ok(1), _) => return Err(Status::unimplemented("send the message uncompressed")),
            _ => return Err(A2aError::Parse("the body is not one gRPC message".to_owned()).into()),
        }
        let (rpc, bodies, size) = (rpc.clone(), bodies.clone(), message.len());
        let decoding = if_large(size, move || {
            bodies.cover_values(&mut memory, size, rpc.count_values(&message)?)?;
            Ok::<_, A2aError>((rpc.params(message)?, size, memory))
        });
        Ok(decoding.await?)
    }
}

fn metadata<'a>(parts: &'a Parts, key: &str) -> Option<&'a str> {
    parts.headers.get(key).map(|value| value.to_str().unwrap_or("?"))
}

fn events(
    first: Task,
    mut rest: OpenStream,
    encoder: Arc<Encoder>,
) -> BoxStream<'static, Result<Document, Status>> {
    let documents = async_stream::try_stream! {
        let mut next = Some(Batch { events: vec![StreamEvent::Task(first)], ends: false });
        while let Some(Batch { events, ends }) = next {
            for event in events {
                let mut placeholders = Placeholders::default();
                let json = encoder.event(event, false, &mut placeholders);
                yield placeholders.document(json);
            }
            next = if ends { None } else { rest.next().await? };
        }
    };
    documents.boxed()
}

fn respond(
    documents: BoxStream<'static, Result<Document, Status>>,
    rpc: Rpc,
    encoder: Arc<Encoder>,
) -> Response<Body> {
    let messages = documents.and_then(move |document| {
        let (chunks, rpc) = (encoder.stream(document), rpc.clone());
        async move {
            let json = chunks.try_collect::<Vec<_>>().await?.concat();
            if_large(json.len(), move || rpc.response(&json)).await.map_err(|error| {
                Status::internal(format!(
                    "protobuf cannot hold this result, so read it as JSON: {error}"
                ))
            })
        }
    });
    let body = EncodeBody::new_server(AsItIs, messages, None, Default::default(), None);
    let mut response = Response::new(Body::new(body));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

/// For messages that are already encoded.
struct AsItIs;

impl tonic::codec::Encoder for AsItIs {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, into: &mut EncodeBuf<'_>) -> Result<(), Status> {
        into.put(message);
        Ok(())
    }
}
