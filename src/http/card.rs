//! `GET /.well-known/agent-card.json`, and the extended card.

use actix_web::http::header::{CACHE_CONTROL, ETag, EntityTag, IfNoneMatch, VARY};
use actix_web::web::Data;
use actix_web::{HttpMessage, HttpRequest, HttpResponse};
use sha2::{Digest, Sha256};
use url::Url;

use super::a2a::requested_version;
use super::{origin, rest};
use crate::a2a::card::{Card, Identity};
use crate::a2a::{Binding, Responder, Version};
use crate::config::{Frozen, Grpc, Style};
use crate::services::a2a::Endpoint;
use crate::services::access::Access;

const MEDIA_TYPES: &[&str] = &["text/plain", "application/json", "image/*", "*/*"];

/// What the cards say of the relay itself.
pub struct Cards {
    pub access: Access,
    pub grpc: Grpc,
}

impl Cards {
    /// `relay_url` is as the caller can reach it.
    pub fn encode(
        &self,
        endpoint: &Endpoint,
        relay_url: &str,
        is_extended: bool,
        responder: &Responder,
    ) -> Vec<u8> {
        let (agent, url) = (&endpoint.agent, format!("{relay_url}{}", endpoint.path));
        let skills =
            &[&*agent.skills, if is_extended { &agent.extended_skills } else { &[] }].concat();
        let plugin = agent.style == Style::Plugin;
        let discovery_url = self.access.oidc().map(|oidc| oidc.discovery_url());
        let grpc = self.grpc_address(relay_url);
        let tenant = if endpoint.is_base { "" } else { agent.id.as_str() };
        let identity = Identity {
            name: &agent.name,
            description: &agent.description,
            version: &agent.version,
            skills,
            media_types: if plugin { &["text"] } else { MEDIA_TYPES },
            endpoint: &format!("{url}{}", if plugin { "/" } else { "" }),
            rest_endpoint: &format!("{url}{}", rest::PATH),
            grpc: grpc.as_deref().map(|address| (address, tenant)),
            needs_token: !self.access.is_open(),
            discovery_url: discovery_url.as_deref(),
        };
        responder.result(Card::new(&identity, responder.version))
    }

    fn grpc_address(&self, relay_url: &str) -> Option<String> {
        match (self.grpc.port?, self.grpc.public_url.as_str()) {
            (port, "") => Some(format!("{}:{port}", Url::parse(relay_url).ok()?.host_str()?)),
            (_, public) => Some(public.to_owned()),
        }
    }
}

pub async fn get(
    request: HttpRequest,
    endpoint: Data<Endpoint>,
    cards: Data<Cards>,
    config: Data<Frozen>,
) -> HttpResponse {
    // A client of a version that we lack needs the card to find that out.
    let version = requested_version(&request).unwrap_or(Some(Version::V1)).unwrap_or(Version::V03);
    let bare = Responder { binding: Binding::Rest, version };
    let body = cards.encode(&endpoint, &origin::own_url(&request, &config), false, &bare);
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
