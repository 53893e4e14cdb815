//! Downloads of the presented files that are too large to travel inside a task.

use actix_web::body::SizedStream;
use actix_web::http::StatusCode;
use actix_web::http::header::{
    CONTENT_DISPOSITION, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use super::access::Denied;
use super::forward::Routed;
use super::{Shared, refusal, unavailable};
use crate::a2a::A2aError;
use crate::config::Role;
use crate::files::kept_path;
use crate::ids::TaskId;

const CHUNK_BYTES: usize = 64 << 10;

pub async fn get(
    request: HttpRequest,
    path: web::Path<(TaskId, String, String)>,
    shared: web::Data<Shared>,
) -> Result<HttpResponse, Denied> {
    let caller = shared.admit(&request, Role::Client)?;
    let (task_id, artifact_id, name) = &*path;
    let routing = async {
        let place = shared.operations.place_task(&caller, task_id, true).await?.without_fallback();
        Ok::<_, A2aError>(shared.route(place, &request, &caller, Bytes::new()).await?)
    };
    match routing.await {
        Ok(Routed::Here(_)) => {}
        Ok(Routed::Answered(response)) => return Ok(response),
        Err(error) => return Ok(unavailable(error)),
    }
    let kept = match shared.operations.load(&caller, task_id).await {
        Ok(_) => kept_path(shared.config(), task_id, artifact_id),
        Err(A2aError::TaskNotFound(_)) => None,
        Err(error) => return Ok(unavailable(error)),
    };
    let opening = async { download(tokio::fs::File::open(kept?).await.ok()?, name).await.ok() };
    Ok(opening.await.unwrap_or_else(|| refusal(StatusCode::NOT_FOUND, "there is no such file")))
}

/// The agent wrote the file, so a browser must never run it as a page of the relay's.
pub async fn download(file: tokio::fs::File, name: &str) -> std::io::Result<HttpResponse> {
    let size = file.metadata().await?.len();
    Ok(HttpResponse::Ok()
        .content_type(mime_guess::from_path(name).first_or_octet_stream().as_ref())
        .insert_header((CONTENT_DISPOSITION, "attachment"))
        .insert_header((X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .insert_header((CONTENT_SECURITY_POLICY, "sandbox"))
        .body(SizedStream::new(size, ReaderStream::with_capacity(file.take(size), CHUNK_BYTES))))
}
