//! `GET /` and the files that it loads, which are part of the binary.

use actix_web::http::StatusCode;
use actix_web::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use actix_web::{HttpRequest, HttpResponse};

use crate::http::refusal;
use crate::services::console::PATH;

/// Attached images are shown from `data:` URLs. Nothing is loaded from anywhere else.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! embed {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../console/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "agents.js",
    "api.js",
    "attachments.js",
    "audit.js",
    "card.js",
    "changes.js",
    "chart.js",
    "composer.js",
    "conversation.css",
    "conversation.js",
    "delivery.js",
    "diff.js",
    "dom.js",
    "drafts.js",
    "entries.js",
    "format.js",
    "header.js",
    "health.js",
    "hooks.js",
    "icon.svg",
    "index.html",
    "main.js",
    "markdown.js",
    "oidc.js",
    "outbox.js",
    "pages.css",
    "pending.js",
    "requests.js",
    "router.js",
    "rows.js",
    "saved.js",
    "scroller.js",
    "session-list.js",
    "sessions.js",
    "shell.js",
    "snippets.js",
    "store.js",
    "style.css",
    "tasks.js",
    "tools.js",
    "transcript.js",
    "usage.js",
    "welcome.js",
    "workers.js",
    "workspace.js",
    "vendor/LICENSE",
    "vendor/hooks.js",
    "vendor/preact.js"
];

pub async fn get(request: HttpRequest) -> HttpResponse {
    let wanted = request
        .path()
        .strip_prefix(PATH)
        .and_then(|path| path.strip_prefix('/'))
        .unwrap_or("index.html");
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
