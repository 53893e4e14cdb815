//! OpenAI's chat API: `/v1/models` and `/v1/chat/completions`.

mod error;
pub mod request;
mod response;

use actix_web::web::{self, Data};
use actix_web::{HttpRequest, HttpResponse};
use serde::Serialize;

use super::auth::{Auth, ClientRoute};
use super::body::{self, Bodies, Format};
use super::request_head;
use crate::a2a::A2aError;
use crate::ids::AgentId;
use crate::offload::if_large;
use crate::services::a2a::Endpoint;
use crate::services::access::Denied;
use crate::services::agents::Agents;
use crate::services::chats::Chats;
use error::ApiError;
use request::ChatRequest;
use response::Completion;

pub const COMPLETIONS_PATH: &str = "/v1/chat/completions";

/// So that a refusal has OpenAI's form too.
type Authenticated = Result<Auth<ClientRoute>, Denied>;

#[derive(Serialize)]
struct Model<'a> {
    id: &'a AgentId,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    name: &'a str,
    description: &'a str,
}

impl<'a> Model<'a> {
    fn of(Endpoint { agent, .. }: &'a Endpoint) -> Self {
        let (id, name, description) = (&agent.id, &*agent.name, &*agent.description);
        Self { id, object: "model", created: 0, owned_by: "dsh-relay", name, description }
    }
}

pub async fn models(auth: Authenticated, agents: Data<Agents>) -> Result<HttpResponse, ApiError> {
    #[derive(Serialize)]
    struct List<'a> {
        object: &'static str,
        data: Vec<Model<'a>>,
    }
    let caller = auth?.requester.caller;
    let data = agents.offered_to(&caller).map(|endpoint| Model::of(endpoint)).collect();
    Ok(HttpResponse::Ok().json(List { object: "list", data }))
}

pub async fn model(
    auth: Authenticated,
    request: HttpRequest,
    id: web::Path<String>,
    agents: Data<Agents>,
) -> Result<HttpResponse, ApiError> {
    let head = request_head(&request, auth?.requester);
    let endpoint = agents.find(&head.requester.caller, &id)?;
    agents.admit(head, endpoint, "GET /v1/models/{id}")?;
    Ok(HttpResponse::Ok().json(Model::of(endpoint)))
}

pub async fn complete(
    auth: Authenticated,
    (request, payload): (HttpRequest, web::Payload),
    bodies: Data<Bodies>,
    agents: Data<Agents>,
    chats: Data<Chats>,
) -> Result<HttpResponse, ApiError> {
    let head = request_head(&request, auth?.requester);
    let reading = bodies.read((&request, payload), Format::Json, bodies.limit);
    let (body, memory) = reading.await.map_err(A2aError::from)?;
    let size = body.len();
    let asked = if_large(size, move || ChatRequest::parse(&body::as_text(&body)?)).await?;
    let endpoint = agents.find(&head.requester.caller, &asked.model)?;
    let namespace = endpoint.agent.namespace(&head.requester.caller.id);
    let client = agents.admit(head, endpoint, &format!("POST {COMPLETIONS_PATH}"))?;
    let (completion, is_streamed) = (Completion::new(&asked), asked.stream);
    let chat = if_large(size, move || asked.into_chat(&namespace)).await?;
    let events = chats.answer(client, chat, is_streamed, memory);
    if is_streamed { completion.streamed(events).await } else { completion.whole(events).await }
}
