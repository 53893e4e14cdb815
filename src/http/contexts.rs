//! `contexts/ID` under each agent: its workspace's files, the upload of its repository, and its deletion.

use actix_web::http::StatusCode;
use actix_web::web::{Data, Path, Payload, Query};
use actix_web::{HttpRequest, HttpResponse, ResponseError};
use percent_encoding::percent_decode_str;

use super::auth::{Auth, ClientRoute};
use super::{files, header, refusal};
use crate::ids::ContextId;
use crate::services::a2a::Endpoint;
use crate::services::contexts::{Answer, ContextError, Contexts, Target};
use crate::services::downloads::Download;

type Response = Result<HttpResponse, ContextError>;

#[derive(serde::Deserialize)]
pub struct Named {
    context: ContextId,
}

pub async fn list(
    (auth, named, endpoint): (Auth<ClientRoute>, Path<Named>, Data<Endpoint>),
    request: HttpRequest,
    contexts: Data<Contexts>,
) -> Response {
    let query = Query::from_query(request.query_string());
    let Query(query) = query.map_err(|error| ContextError::Invalid(error.to_string()))?;
    let page = contexts.list_files(&target(&auth, named, &endpoint)?, query).await?;
    Ok(respond(page, |page| HttpResponse::Ok().json(page)))
}

pub async fn download(
    (auth, named, endpoint): (Auth<ClientRoute>, Path<Named>, Data<Endpoint>),
    request: HttpRequest,
    contexts: Data<Contexts>,
) -> Response {
    // As it was sent, since a file's name need not be UTF-8.
    let depth = endpoint.path.matches('/').count() + "/contexts/ID/files/".matches('/').count();
    let encoded = request.uri().path().splitn(depth + 1, '/').last().unwrap_or_default();
    let (path, target) =
        (Vec::from_iter(percent_decode_str(encoded)), target(&auth, named, &endpoint)?);
    Ok(respond(contexts.open_file(&target, &path, files::conditions(&request)).await?, |file| {
        let download = Download::Local(file, String::from_utf8_lossy(&path).into());
        files::respond(download, &request).unwrap_or_else(|error| error.error_response())
    }))
}

pub async fn upload(
    (auth, named, endpoint): (Auth<ClientRoute>, Path<Named>, Data<Endpoint>),
    (request, payload): (HttpRequest, Payload),
    contexts: Data<Contexts>,
) -> Response {
    let declared = header(&request, "content-length").and_then(|length| length.parse().ok());
    if declared > Some(contexts.uploads.max_bytes) {
        return Err(ContextError::TooLarge(contexts.uploads.max_bytes));
    }
    Ok(respond(contexts.upload(&target(&auth, named, &endpoint)?, payload).await?, no_content))
}

pub async fn delete(
    (auth, named, endpoint): (Auth<ClientRoute>, Path<Named>, Data<Endpoint>),
    contexts: Data<Contexts>,
) -> Response {
    Ok(respond(contexts.delete(&target(&auth, named, &endpoint)?).await?, no_content))
}

fn target<'a>(
    auth: &'a Auth<ClientRoute>,
    named: Path<Named>,
    endpoint: &'a Endpoint,
) -> Result<Target<'a>, ContextError> {
    let id = named.into_inner().context;
    // In the URL for another node, dots would lead to another route.
    if matches!(id.as_str(), "." | "..") || id.contains(char::is_control) {
        return Err(ContextError::Invalid("that is not the id of a context".to_owned()));
    }
    Ok(Target { requester: &auth.requester, endpoint, id })
}

pub fn respond<T>(answer: Answer<T>, local: impl FnOnce(T) -> HttpResponse) -> HttpResponse {
    match answer {
        Answer::Local(answer) => local(answer),
        Answer::Remote(response) => files::relayed(response),
    }
}

fn no_content((): ()) -> HttpResponse {
    HttpResponse::NoContent().finish()
}

impl ResponseError for ContextError {
    fn error_response(&self) -> HttpResponse {
        let status = match self {
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::NoContext | Self::NoWorkspace | Self::SharedWorkspace | Self::NoFile(_) => {
                StatusCode::NOT_FOUND
            }
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Busy(_) => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        refusal(status, &self.to_string())
    }
}
