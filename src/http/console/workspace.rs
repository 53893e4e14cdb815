//! A session's changes and files. Unlike the routes of contexts, these let an admin see another's.

use actix_web::web::{Data, Query};
use actix_web::{HttpRequest, HttpResponse};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use reqwest::Method;
use serde::Deserialize;
use tokio_util::io::ReaderStream;

use crate::config::Role;
use crate::domain::caller::Caller;
use crate::http::auth::{Auth, ClientRoute};
use crate::http::contexts::respond;
use crate::http::files;
use crate::ids::SessionId;
use crate::services::a2a::Endpoint;
use crate::services::access::Requester;
use crate::services::console::{Console, workspace};
use crate::services::contexts::{Contexts, FileQuery, Target};
use crate::services::downloads::{Download, DownloadError};
use crate::services::gateway::GatewayError;

type Response = actix_web::Result<HttpResponse>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Place {
    session_id: SessionId,
    /// Of a file, or of the folder to list.
    #[serde(default)]
    path: String,
    #[serde(default)]
    page_token: String,
}

/// A line of JSON and then the patch, so that what is shown and what is saved are the same. 204 without a repository.
pub async fn changes(
    (auth, request, place): (Auth<ClientRoute>, HttpRequest, Query<Place>),
    console: Data<Console>,
) -> Response {
    if let Some(response) = from_its_node(&console, &auth.requester, &request, &place).await? {
        return Ok(response);
    }
    let found =
        workspace::changes(&console.gateway.local, &auth.requester.caller, &place.session_id).await;
    let Some((changes, patch)) = found.map_err(DownloadError::from)? else {
        return Ok(HttpResponse::NoContent().finish());
    };
    let line = Bytes::from(serde_json::to_string(&changes)? + "\n");
    let body = stream::iter([Ok(line)]).chain(ReaderStream::new(tokio::fs::File::from_std(patch)));
    Ok(HttpResponse::Ok().content_type("application/octet-stream").streaming(body))
}

pub async fn list(
    asked: (Auth<ClientRoute>, HttpRequest, Query<Place>),
    (console, contexts): (Data<Console>, Data<Contexts>),
) -> Response {
    let (_, _, place) = &asked;
    let query = FileQuery {
        folder: place.path.clone(),
        page_size: None,
        page_token: place.page_token.clone(),
    };
    as_its_owner(&asked, &console, async |target| {
        Ok(respond(contexts.list_files(target, query).await?, |page| HttpResponse::Ok().json(page)))
    })
    .await
}

pub async fn download(
    asked: (Auth<ClientRoute>, HttpRequest, Query<Place>),
    (console, contexts): (Data<Console>, Data<Contexts>),
) -> Response {
    let (_, request, place) = &asked;
    as_its_owner(&asked, &console, async |target| {
        let found = contexts.open_file(target, place.path.as_bytes(), Default::default()).await?;
        Ok(respond(found, |file| {
            files::respond(Download::Local(file, place.path.clone()), request)
                .unwrap_or_else(HttpResponse::from_error)
        }))
    })
    .await
}

async fn as_its_owner(
    (auth, request, place): &(Auth<ClientRoute>, HttpRequest, Query<Place>),
    console: &Console,
    read: impl AsyncFnOnce(&Target<'_>) -> Response,
) -> Response {
    if let Some(response) = from_its_node(console, &auth.requester, request, place).await? {
        return Ok(response);
    }
    let gateway = &console.gateway.local;
    let context = workspace::context_of(gateway, &auth.requester.caller, &place.session_id).await;
    let context = context.map_err(DownloadError::from)?;
    let homes = gateway
        .pool
        .agent(&context.agent)
        .ok_or_else(GatewayError::no_agent)
        .map_err(DownloadError::from)?;
    let requester =
        &Requester { caller: Caller::new(context.owner, Role::Client), ..auth.requester.clone() };
    read(&Target { requester, endpoint: &Endpoint::of(homes.agent.clone()), id: context.id }).await
}

/// `None` for a session of this node.
async fn from_its_node(
    console: &Console,
    requester: &Requester,
    request: &HttpRequest,
    place: &Place,
) -> Result<Option<HttpResponse>, DownloadError> {
    let remote = &console.gateway.remote;
    let Some(peer) = remote.owner_of(&place.session_id).await? else { return Ok(None) };
    let path = format!("{}?{}", request.path(), request.query_string());
    Ok(Some(files::relayed(
        remote.peers.request(&peer, Method::GET, &path).send_as(requester).await?,
    )))
}
