//! Downloads of the presented files that are too large to travel inside a task.

use actix_web::body::SizedStream;
use actix_web::http::StatusCode;
use actix_web::http::header::{
    CONTENT_DISPOSITION, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use actix_web::{HttpRequest, HttpResponse, web};
use tokio_util::io::ReaderStream;

use super::access::Denied;
use super::{Shared, refusal};
use crate::a2a::A2aError;
use crate::config::Role;
use crate::files::kept_path;

const CHUNK_BYTES: usize = 64 << 10;

pub async fn get(
    request: HttpRequest,
    path: web::Path<(String, String, String)>,
    shared: web::Data<Shared>,
) -> Result<HttpResponse, Denied> {
    let caller = shared.admit(&request, Role::Client)?;
    let (task_id, artifact_id, name) = &*path;
    let kept = match shared.operations.load(&caller, task_id).await {
        Ok(_) => kept_path(shared.config(), task_id, artifact_id),
        Err(A2aError::TaskNotFound(_)) => None,
        Err(error) => return Ok(refusal(StatusCode::SERVICE_UNAVAILABLE, &error.to_string())),
    };
    let opening = async {
        let file = tokio::fs::File::open(kept?).await.ok()?;
        Some((file.metadata().await.ok()?.len(), file))
    };
    let Some((size, file)) = opening.await else {
        return Ok(refusal(StatusCode::NOT_FOUND, "there is no such file"));
    };
    // The agent wrote it, so a browser must never run it as a page of the relay's.
    Ok(HttpResponse::Ok()
        .content_type(mime_guess::from_path(name).first_or_octet_stream().as_ref())
        .insert_header((CONTENT_DISPOSITION, "attachment"))
        .insert_header((X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .insert_header((CONTENT_SECURITY_POLICY, "sandbox"))
        .body(SizedStream::new(size, ReaderStream::with_capacity(file, CHUNK_BYTES))))
}
