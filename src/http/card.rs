//! `GET /.well-known/agent-card.json`, and the extended card.

use actix_web::http::header::{CACHE_CONTROL, ETag, EntityTag, IfNoneMatch, VARY};
use actix_web::{HttpMessage, HttpRequest, HttpResponse, web};
use sha2::{Digest, Sha256};

use super::a2a::requested_version;
use super::{Shared, rest};
use crate::a2a::card::{Card, Identity, Skill};
use crate::a2a::{Binding, Responder, Version};
use crate::config::Style;

const MEDIA_TYPES: &[&str] = &["text/plain", "application/json", "image/*", "*/*"];

pub fn extended(shared: &Shared, request: &HttpRequest, responder: &Responder) -> Vec<u8> {
    let agent = &shared.config().agent;
    encode(shared, request, &[&*agent.skills, &*agent.extended_skills].concat(), responder)
}

fn encode(
    shared: &Shared,
    request: &HttpRequest,
    skills: &[Skill],
    responder: &Responder,
) -> Vec<u8> {
    let (config, url) = (shared.config(), shared.a2a_url(request));
    let plugin = config.a2a.style == Style::Plugin;
    let identity = Identity {
        name: &config.agent.name,
        description: &config.agent.description,
        version: &config.agent.version,
        skills,
        media_types: if plugin { &["text"] } else { MEDIA_TYPES },
        endpoint: &format!("{url}{}", if plugin { "/" } else { "" }),
        rest_endpoint: &format!("{url}{}", rest::PATH),
        needs_token: shared.has_tokens(),
    };
    responder.result(Card::new(&identity, responder.version))
}

pub async fn get(request: HttpRequest, shared: web::Data<Shared>) -> HttpResponse {
    // A client of a version that we lack needs the card to find that out.
    let version = requested_version(&request).unwrap_or(Version::V1);
    let bare = Responder { binding: Binding::Rest, version };
    let body = encode(&shared, &request, &shared.config().agent.skills, &bare);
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
