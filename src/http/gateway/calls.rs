//! `POST /dsh/api/METHOD`

use std::cmp::Reverse;

use actix_web::http::{Method, StatusCode};
use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::Value;

use super::{Failure, Form, peers};
use crate::actors::gateway::SessionList;
use crate::config::Role;
use crate::domain::caller::Caller;
use crate::dsh::frames::Summary;
use crate::dsh::{Outcome, UPLOAD};
use crate::gateway::{Call, Envelope, GatewayError, NO_SUCH_REQUEST, UNAVAILABLE};
use crate::http::forward::relayed;
use crate::http::{Shared, body};
use crate::ids::SessionId;

pub async fn any(
    request: HttpRequest,
    method: web::Path<String>,
    payload: web::Payload,
    shared: web::Data<Shared>,
) -> HttpResponse {
    let mut form = if *method == UPLOAD { Form::Bare } else { Form::Reply { rpc_id: Value::Null } };
    let answering = async {
        let caller = shared.admit(&request, Role::Client)?;
        if request.method() != Method::POST {
            let refusal =
                GatewayError::not_offered(&format!("{} {method}", request.method())).refusal();
            return Ok(form.respond(StatusCode::NOT_FOUND, Outcome::refused(&refusal)));
        }
        let body = body::read(&request, payload, shared.config().limits.body_bytes).await?;
        if *method == UPLOAD {
            return Ok(upload(&shared, (&request, body), &caller).await?);
        }
        let mut envelope = Envelope::parse(&body::as_text(&body)?)?;
        form = Form::Reply { rpc_id: envelope.rpc_id.take() };
        if envelope.method.is_some_and(|named| named != *method) {
            return Err(GatewayError::BadRequest(
                "the body's method is not that of the path".into(),
            )
            .into());
        }
        Ok::<_, Failure>(
            call(&shared, (&request, body), &caller, (&method, envelope.payload.args), &form)
                .await?,
        )
    };
    let answered = answering.await;
    answered.unwrap_or_else(|failure| form.refuse(&failure))
}

async fn call(
    shared: &Shared,
    (request, body): (&HttpRequest, Bytes),
    caller: &Caller,
    (method, args): (&str, Value),
    form: &Form,
) -> Result<HttpResponse, GatewayError> {
    let call = Call::read(method, &args)?;
    if let Some(session_id) = call.session_id()
        && let Some(owner) = peers::owner_of(shared, session_id).await?
    {
        return Ok(relayed(shared.pass_on(&owner, request, caller, body).await?));
    }
    let (is_list, is_answer) = (matches!(call, Call::List), matches!(call, Call::Answer(_)));
    let own = shared.gateway.call(caller, call, method, args).await;
    let is_elsewhere =
        matches!(own, Err(GatewayError::NoSuchRequest | GatewayError::Unavailable(_)));
    let outcome = if shared.visit(request).is_none() && (is_list || (is_answer && is_elsewhere)) {
        let mut all = vec![own];
        all.extend(peers::ask_all(shared, (request, body), caller).await);
        if is_list { merged_lists(all)? } else { fate_of_answer(all)? }
    } else {
        own?
    };
    Ok(form.respond(StatusCode::OK, outcome))
}

/// Most recently used first. A node that is down is left out, unless all are.
fn merged_lists(mut all: Vec<Result<Outcome, GatewayError>>) -> Result<Outcome, GatewayError> {
    if all.len() == 1 || !all.iter().flatten().any(|outcome| outcome.ok) {
        return all.swap_remove(0);
    }
    let lists = all.into_iter().flatten().flat_map(|outcome| outcome.into_value("session/list"));
    let mut items: Vec<_> = lists.flat_map(|list: SessionList| list.items).collect();
    items.sort_by_cached_key(|json| {
        Reverse(serde_json::from_str(json.get()).map_or(0, |session: Summary| session.updated_at))
    });
    Ok(Outcome::of(SessionList { items }))
}

/// What the node with the request said. If surely none has it, the answer came too late, and as with dsh
/// that is no error.
fn fate_of_answer(all: Vec<Result<Outcome, GatewayError>>) -> Result<Outcome, GatewayError> {
    let mut fate = Ok(Outcome::DONE);
    for said in all {
        let refusal = said.as_ref().map_or_else(|error| Some(error.refusal()), Outcome::refusal);
        match refusal.map(|refusal| refusal.code).as_deref() {
            Some(NO_SUCH_REQUEST) => {}
            Some(UNAVAILABLE) => fate = said,
            _ => return said,
        }
    }
    fate
}

async fn upload(
    shared: &Shared,
    (request, body): (&HttpRequest, Bytes),
    caller: &Caller,
) -> Result<HttpResponse, GatewayError> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct File {
        session_id: SessionId,
        #[serde(default)]
        name: String,
    }
    let file = web::Query::<File>::from_query(request.query_string());
    let file = file.map_err(|error| GatewayError::BadRequest(error.to_string()))?;
    if let Some(owner) = peers::owner_of(shared, &file.session_id).await? {
        return Ok(relayed(shared.pass_on(&owner, request, caller, body).await?));
    }
    let outcome = shared.gateway.upload(caller, &file.session_id, &file.name, body).await?;
    Ok(Form::Bare.respond(StatusCode::OK, outcome))
}
