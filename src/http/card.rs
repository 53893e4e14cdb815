//! `GET /.well-known/agent-card.json`, and the extended card.

use std::sync::Arc;

use actix_web::http::header::{CACHE_CONTROL, ETag, EntityTag, IfNoneMatch, VARY};
use actix_web::web::Data;
use actix_web::{HttpMessage, HttpRequest, HttpResponse};
use sha2::{Digest, Sha256};

use super::a2a::requested_version;
use super::{origin, rest};
use crate::a2a::card::{Card, Identity, Skill};
use crate::a2a::{Binding, Responder, Version};
use crate::config::{Frozen, Style};
use crate::domain::agent::AgentProfile;
use crate::services::access::Access;

const MEDIA_TYPES: &[&str] = &["text/plain", "application/json", "image/*", "*/*"];

/// Makes an agent's cards. Each method takes the relay's URL as the caller can reach it.
pub struct Cards {
    pub agent: Arc<AgentProfile>,
    /// `a2a.base_path`
    pub base_path: String,
    pub access: Access,
}

impl Cards {
    /// Where the agent's A2A routes are.
    pub fn endpoint(&self, relay_url: &str) -> String {
        format!("{relay_url}{}", self.base_path)
    }

    pub fn extended(&self, relay_url: &str, responder: &Responder) -> Vec<u8> {
        self.encode(
            relay_url,
            &[&*self.agent.skills, &*self.agent.extended_skills].concat(),
            responder,
        )
    }

    fn encode(&self, relay_url: &str, skills: &[Skill], responder: &Responder) -> Vec<u8> {
        let (agent, url) = (&self.agent, self.endpoint(relay_url));
        let plugin = agent.style == Style::Plugin;
        let identity = Identity {
            name: &agent.name,
            description: &agent.description,
            version: &agent.version,
            skills,
            media_types: if plugin { &["text"] } else { MEDIA_TYPES },
            endpoint: &format!("{url}{}", if plugin { "/" } else { "" }),
            rest_endpoint: &format!("{url}{}", rest::PATH),
            needs_token: self.access.has_tokens(),
        };
        responder.result(Card::new(&identity, responder.version))
    }
}

pub async fn get(request: HttpRequest, cards: Data<Cards>, config: Data<Frozen>) -> HttpResponse {
    // A client of a version that we lack needs the card to find that out.
    let version = requested_version(&request).unwrap_or(Some(Version::V1)).unwrap_or(Version::V03);
    let bare = Responder { binding: Binding::Rest, version };
    let body = cards.encode(&origin::own_url(&request, &config), &cards.agent.skills, &bare);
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
