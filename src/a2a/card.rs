//! The agent card.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Version;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Skill {
    pub id: String,
    pub name: String,
    pub description: String,
    pub tags: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub examples: Vec<String>,
}

/// What differs from one relay's card to another's.
pub struct Identity<'a> {
    pub name: &'a str,
    pub description: &'a str,
    pub version: &'a str,
    pub skills: &'a [Skill],
    pub media_types: &'static [&'static str],
    pub endpoint: &'a str,
    pub rest_endpoint: &'a str,
    /// The address, and the tenant that picks this agent there.
    pub grpc: Option<(&'a str, &'a str)>,
    pub needs_token: bool,
    /// The URL of the OIDC issuer's discovery document.
    pub discovery_url: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Card<'a> {
    name: &'a str,
    description: &'a str,
    version: &'a str,
    supported_interfaces: Vec<Interface<'a>>,
    capabilities: Capabilities,
    default_input_modes: &'static [&'static str],
    default_output_modes: &'static [&'static str],
    skills: &'a [Skill],
    #[serde(skip_serializing_if = "Option::is_none")]
    security_schemes: Option<ByScheme<Scheme<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    security_requirements: Option<Vec<Requirement>>,
    #[serde(flatten)]
    v03: Option<CardKeys03<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Interface<'a> {
    url: &'a str,
    protocol_binding: &'static str,
    protocol_version: &'static str,
    #[serde(skip_serializing_if = "str::is_empty")]
    tenant: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Capabilities {
    streaming: bool,
    push_notifications: bool,
    extended_agent_card: bool,
    extensions: [Extension; 1],
}

#[derive(Serialize)]
struct Extension {
    uri: &'static str,
    description: &'static str,
}

const MESSAGE_OPTIONS: Extension = Extension {
    uri: "urn:dsh-relay:message-options:1",
    description: "In a message's metadata.dshAgent, answers is \"whole\" or \"deltas\". With \
                  unattended set to true the task never waits for a reply. repo is the name or the https \
                  URL of a git repository to work in, and each task then ends with the artifact diff",
};

type ByScheme<T> = BTreeMap<&'static str, T>;

/// As 1.0 has it, and beside that as 0.3 has it.
#[derive(Serialize)]
struct Scheme<'a> {
    #[serde(flatten)]
    v1: SchemeV1<'a>,
    #[serde(flatten)]
    v03: Option<SchemeV03<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum SchemeV1<'a> {
    HttpAuthSecurityScheme { scheme: &'static str },
    OpenIdConnectSecurityScheme { open_id_connect_url: &'a str },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
enum SchemeV03<'a> {
    Http { scheme: &'static str },
    OpenIdConnect { open_id_connect_url: &'a str },
}

#[derive(Serialize)]
struct Requirement {
    schemes: ByScheme<Scopes>,
}

#[derive(Serialize)]
struct Scopes {
    list: [&'static str; 0],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct CardKeys03<'a> {
    url: &'a str,
    preferred_transport: &'static str,
    protocol_version: &'static str,
    supports_authenticated_extended_card: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    security: Option<Vec<ByScheme<[&'static str; 0]>>>,
}

impl<'a> Card<'a> {
    /// A 1.0 client gets a pure 1.0 card. Everyone else gets the keys of both versions, because 0.3
    /// clients cannot read the pure one and a card is often fetched with no version header.
    pub fn new(agent: &Identity<'a>, version: Version) -> Self {
        let both = version == Version::V03;
        let interface = |url, protocol_binding, protocol_version| Interface {
            url,
            protocol_binding,
            protocol_version,
            tenant: "",
        };
        let mut supported_interfaces = vec![
            interface(agent.endpoint, "JSONRPC", "1.0"),
            interface(agent.rest_endpoint, "HTTP+JSON", "1.0"),
            interface(agent.endpoint, "JSONRPC", "0.3"),
        ];
        let grpc = |(url, tenant)| Interface { tenant, ..interface(url, "GRPC", "1.0") };
        supported_interfaces.extend(agent.grpc.map(grpc));
        let mut schemes = ByScheme::new();
        if agent.needs_token {
            let (v1, v03) = (
                SchemeV1::HttpAuthSecurityScheme { scheme: "Bearer" },
                SchemeV03::Http { scheme: "Bearer" },
            );
            schemes.insert("bearer", Scheme { v1, v03: both.then_some(v03) });
        }
        if let Some(open_id_connect_url) = agent.discovery_url {
            let v1 = SchemeV1::OpenIdConnectSecurityScheme { open_id_connect_url };
            schemes.insert(
                "oidc",
                Scheme {
                    v1,
                    v03: both.then_some(SchemeV03::OpenIdConnect { open_id_connect_url }),
                },
            );
        }
        // Any one of them will do.
        let names: Vec<_> = schemes.keys().copied().collect();
        let requirement =
            |name: &&'static str| Requirement { schemes: [(*name, Scopes { list: [] })].into() };
        Self {
            name: agent.name,
            description: agent.description,
            version: agent.version,
            supported_interfaces,
            capabilities: Capabilities {
                streaming: true,
                push_notifications: true,
                extended_agent_card: true,
                extensions: [MESSAGE_OPTIONS],
            },
            default_input_modes: agent.media_types,
            default_output_modes: agent.media_types,
            skills: agent.skills,
            security_schemes: agent.needs_token.then_some(schemes),
            security_requirements: agent
                .needs_token
                .then(|| names.iter().map(requirement).collect()),
            v03: both.then(|| CardKeys03 {
                url: agent.endpoint,
                preferred_transport: "JSONRPC",
                protocol_version: "0.3.0",
                supports_authenticated_extended_card: true,
                security: agent
                    .needs_token
                    .then(|| names.iter().map(|name| [(*name, [])].into()).collect()),
            }),
        }
    }
}
