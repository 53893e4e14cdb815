//! Downloads of files, whole or in ranges.

use actix_files::NamedFile;
use actix_web::http::StatusCode;
use actix_web::http::header::{
    CONTENT_SECURITY_POLICY, ContentDisposition, DispositionType, HeaderValue,
    X_CONTENT_TYPE_OPTIONS,
};
use actix_web::web::Data;
use actix_web::{HttpRequest, HttpResponse, ResponseError, web};
use futures_util::TryStreamExt;
use reqwest::header::{HeaderMap, HeaderName};

use super::auth::{Auth, ClientRoute};
use super::{header, refusal};
use crate::ids::TaskId;
use crate::services::a2a::Endpoint;
use crate::services::downloads::{Download, DownloadError, Downloads};

const CONDITIONS: [&str; 6] =
    ["range", "if-range", "if-match", "if-none-match", "if-modified-since", "if-unmodified-since"];
/// These describe one hop, or are added again on the way out.
const HOP_HEADERS: [&str; 4] = ["connection", "content-length", "date", "transfer-encoding"];

pub async fn get(
    auth: Auth<ClientRoute>,
    request: HttpRequest,
    path: web::Path<(TaskId, String, String)>,
    endpoint: Data<Endpoint>,
    downloads: Data<Downloads>,
) -> Result<HttpResponse, DownloadError> {
    respond(
        downloads
            .of_task(&auth.requester, &endpoint, path.into_inner(), conditions(&request))
            .await?,
        &request,
    )
}

/// The headers that ask for a part of a file, or for a version of it.
pub fn conditions(request: &HttpRequest) -> HeaderMap {
    let condition =
        |name| Some((HeaderName::from_static(name), header(request, name)?.try_into().ok()?));
    CONDITIONS.into_iter().filter_map(condition).collect()
}

pub fn respond(download: Download, request: &HttpRequest) -> Result<HttpResponse, DownloadError> {
    let (file, name) = match download {
        Download::Local(file, name) => (file, name),
        Download::Remote(response) => return Ok(relayed(response)),
    };
    let file = NamedFile::from_file(file, "download")
        .map_err(|error| DownloadError::Unavailable(error.to_string()))?;
    // The agent wrote the file, so a browser must never run it as a page of the relay's.
    let attachment =
        ContentDisposition { disposition: DispositionType::Attachment, parameters: Vec::new() };
    let file = file
        .set_content_type(mime_guess::from_path(name).first_or_octet_stream())
        .prefer_utf8(false);
    let mut response = file.set_content_disposition(attachment).into_response(request);
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    Ok(response)
}

/// If the other node dies meanwhile, the caller's connection breaks as it would have with that node.
pub fn relayed(response: reqwest::Response) -> HttpResponse {
    let status = StatusCode::from_u16(response.status().as_u16());
    let mut relayed = HttpResponse::build(status.unwrap_or(StatusCode::BAD_GATEWAY));
    for (name, value) in
        response.headers().iter().filter(|(name, _)| !HOP_HEADERS.contains(&name.as_str()))
    {
        relayed.append_header((name.as_str(), value.as_bytes()));
    }
    relayed.streaming(response.bytes_stream().map_err(reqwest::Error::without_url))
}

impl ResponseError for DownloadError {
    fn error_response(&self) -> HttpResponse {
        match self {
            Self::NotFound(problem) => refusal(StatusCode::NOT_FOUND, problem),
            Self::Unavailable(problem) => refusal(StatusCode::SERVICE_UNAVAILABLE, problem),
        }
    }
}
