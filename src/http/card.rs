//! `GET /.well-known/agent-card.json`

use actix_web::http::header::{CACHE_CONTROL, ETag, EntityTag, IfNoneMatch, VARY};
use actix_web::{HttpMessage, HttpRequest, HttpResponse, web};
use sha2::{Digest, Sha256};

use super::Shared;
use super::jsonrpc::requested_version;
use crate::a2a::Version;
use crate::a2a::card::{Card, Identity};
use crate::config::Style;

const MEDIA_TYPES: &[&str] = &["text/plain", "application/json", "image/*", "*/*"];

pub async fn get(request: HttpRequest, shared: web::Data<Shared>) -> HttpResponse {
    let config = shared.config();
    let plugin = config.a2a.style == Style::Plugin;
    let endpoint = shared.a2a_url(&request) + if plugin { "/" } else { "" };
    let identity = Identity {
        name: &config.agent.name,
        description: &config.agent.description,
        version: &config.agent.version,
        skills: &config.agent.skills,
        media_types: if plugin { &["text"] } else { MEDIA_TYPES },
        endpoint: &endpoint,
        needs_token: shared.has_tokens(),
    };
    // A client of a version that we lack needs the card to find that out.
    let version = requested_version(&request).unwrap_or(Version::V1);
    let body = serde_json::to_vec(&Card::new(&identity, version)).unwrap_or_default();
    let tag = EntityTag::new_strong(hex::encode(&Sha256::digest(&body)[..12]));
    let unchanged = match request.get_header::<IfNoneMatch>() {
        Some(IfNoneMatch::Any) => true,
        Some(IfNoneMatch::Items(known)) => known.iter().any(|known| known.weak_eq(&tag)),
        None => false,
    };
    let mut response = if unchanged { HttpResponse::NotModified() } else { HttpResponse::Ok() };
    response.insert_header(ETag(tag)).insert_header((VARY, Version::HEADER));
    response.insert_header((CACHE_CONTROL, "max-age=300"));
    if unchanged { response.finish() } else { response.content_type("application/json").body(body) }
}
