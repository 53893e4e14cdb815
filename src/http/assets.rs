//! `GET /` and the files that it loads, which are part of the binary.

use actix_web::http::StatusCode;
use actix_web::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use actix_web::{HttpRequest, HttpResponse};

use super::refusal;

/// Attached images are shown from `data:` URLs. Nothing is loaded from anywhere else.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! embed {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../console/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "api.js",
    "attachments.js",
    "card.js",
    "chart.js",
    "composer.js",
    "conversation.css",
    "conversation.js",
    "shell.js",
    "oidc.js",
    "welcome.js",
    "dom.js",
    "entries.js",
    "format.js",
    "health.js",
    "icon.svg",
    "index.html",
    "main.js",
    "requests.js",
    "sessions.js",
    "style.css",
    "tasks.js",
    "tools.js",
    "transcript.js"
];

pub async fn get(request: HttpRequest) -> HttpResponse {
    let wanted = request.match_info().get("file").unwrap_or("index.html");
    let Some((name, content)) = FILES.iter().find(|(name, _)| *name == wanted) else {
        return refusal(StatusCode::NOT_FOUND, "the console has no such file");
    };
    HttpResponse::Ok()
        .content_type(format!(
            "{}; charset=utf-8",
            mime_guess::from_path(name).first_or_text_plain()
        ))
        .insert_header((CONTENT_SECURITY_POLICY, POLICY))
        .insert_header((X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .insert_header((REFERRER_POLICY, "no-referrer"))
        .insert_header((CACHE_CONTROL, "no-cache"))
        .body(*content)
}
