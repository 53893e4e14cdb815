//! The calls that the model proxy passes on for one agent, each with its URL and the secrets that it gets.

use std::sync::Arc;

use hyper::Method;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

use crate::config::{Agent, Api, McpServer, Provider, Providers};
use crate::dsh::agent_patch::{DEEPSEEK_KEY, PLACEHOLDER_KEY, key_variable};
use crate::net::is_loopback;
use crate::sandbox::services_url;
use crate::secret::Secret;

const DEEPSEEK_URL: &str = "https://api.deepseek.com/anthropic";
const DEEPSEEK_TOOLS_URL: &str = "https://api.deepseek.com/v1/tools";
/// What dsh has in place of each key.
const PLACEHOLDER: &str = "held-by-the-relay";

#[derive(Debug, thiserror::Error)]
pub enum RouteError {
    #[error("{0} is not an http or https URL")]
    Url(String),
    #[error("{0} has a character that HTTP does not allow")]
    Header(String),
    #[error("cannot make an HTTP client: {}", crate::text::root_cause(.0))]
    Client(#[from] reqwest::Error),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Its reply has a usage.
    Model,
    /// DeepSeek's search and fetch, which use the key and no model.
    Tool,
    /// DeepSeek's Files API, with the paths below it.
    Files,
    Mcp,
}

#[derive(Clone)]
pub struct Route {
    /// As dsh calls it.
    pub path: String,
    pub kind: Kind,
    pub url: Url,
    /// They hold the secrets.
    pub headers: HeaderMap,
    pub client: reqwest::Client,
}

#[derive(Clone)]
pub struct Routes {
    all: Arc<[Route]>,
    /// The variable of the agent's key, if it has one and that is set.
    key_variable: Option<String>,
    /// The agent's own, as its dsh is told of them.
    pub providers: Providers,
    pub mcp_servers: Vec<McpServer>,
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

struct Builder {
    all: Vec<Route>,
    direct: reqwest::Client,
    /// It honours the host's proxy variables.
    outward: reqwest::Client,
}

impl Routes {
    pub fn new(
        agent: &Agent,
        providers: &Providers,
        variable: Variables,
    ) -> Result<Self, RouteError> {
        let variable =
            |name: &str| Some(variable(name)?.trim().to_owned()).filter(|it| !it.is_empty());
        // A redirect would take the key elsewhere.
        let client = || {
            let builder = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
            builder.connect_timeout(super::egress::CONNECT_TIMEOUT)
        };
        let mut routes = Builder {
            all: Vec::new(),
            direct: client().no_proxy().build()?,
            outward: client().build()?,
        };
        let key_variable = key_variable(&agent.provider, providers);
        let key = key_variable.and_then(|name| Some((name, variable(name)?)));
        let mut seen = Providers::new();
        if let Some((name, provider)) = providers.get_key_value(&agent.provider) {
            seen.insert(name.clone(), routes.add_provider(name, provider, key.as_ref())?);
        } else if key_variable == Some(DEEPSEEK_KEY) {
            routes.add_deepseek(key.as_ref(), &variable)?;
        }
        let mcp_servers = agent.mcp_servers.iter().map(|server| routes.add_server(server));
        let mcp_servers = mcp_servers.collect::<Result<_, _>>()?;
        let key_variable = key.map(|(name, _)| name.to_owned());
        Ok(Self { all: routes.all.into(), key_variable, providers: seen, mcp_servers })
    }

    /// With the rest of the path, which only the Files API has.
    pub fn find<'a>(&self, method: &Method, path: &'a str) -> Option<(&Route, &'a str)> {
        self.all.iter().find_map(|route| {
            let rest = path.strip_prefix(&route.path)?;
            let is_needed = match (route.kind, method, rest) {
                (_, &Method::POST, "") | (Kind::Mcp, &Method::GET | &Method::DELETE, "") => true,
                (Kind::Files, &Method::GET, "") => true,
                (Kind::Files, &Method::GET | &Method::DELETE, _) => rest.starts_with('/'),
                _ => false,
            };
            is_needed.then_some((route, rest))
        })
    }

    /// What points dsh at the proxy.
    pub fn environment(&self) -> Vec<(String, String)> {
        let mut all = vec![
            ("DEEPSEEK_BASE_URL", services_url("/deepseek")),
            ("DEEPSEEK_SEARCH_BASE_URL", services_url("/search")),
            (PLACEHOLDER_KEY.0, PLACEHOLDER_KEY.1.to_owned()),
        ];
        all.extend(self.key_variable.as_deref().map(|name| (name, PLACEHOLDER.to_owned())));
        all.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    /// For the entry `web-deepseek-api`, which has no variable.
    pub fn tools_url() -> String {
        services_url("/tools")
    }
}

type Key<'a> = Option<&'a (&'a str, String)>;

impl Builder {
    fn add_deepseek(&mut self, key: Key, variable: Variables) -> Result<(), RouteError> {
        let headers = key_header(Api::AnthropicMessages, key)?;
        let url = |name| variable(name).map(|text| parse(name, &text)).transpose();
        let official = parse("", DEEPSEEK_URL)?;
        let base = url("DEEPSEEK_BASE_URL")?.unwrap_or(official.clone());
        let is_official = base.origin() == official.origin();
        let has_version = base.path().trim_end_matches('/').ends_with("/v1");
        let root = if has_version { base } else { below(&base, "/v1") };
        self.add("/deepseek/v1/messages", Kind::Model, below(&root, "/messages"), &headers);
        self.add("/deepseek/v1/files", Kind::Files, below(&root, "/files"), &headers);
        // The key of another server is not sent to DeepSeek.
        let search =
            url("DEEPSEEK_SEARCH_BASE_URL")?.or(is_official.then(|| below(&official, "/v1")));
        if let Some(search) = search {
            self.add("/search/messages", Kind::Model, below(&search, "/messages"), &headers);
        }
        for call in ["/search", "/fetch"].into_iter().filter(|_| is_official) {
            let url = below(&parse("", DEEPSEEK_TOOLS_URL)?, call);
            let mut headers = headers.clone();
            headers.extend(key_header(Api::OpenaiCompletions, key)?);
            self.add(&format!("/tools{call}"), Kind::Tool, url, &headers);
        }
        Ok(())
    }

    fn add_provider(
        &mut self,
        name: &str,
        provider: &Provider,
        key: Key,
    ) -> Result<Provider, RouteError> {
        let base = parse(&format!("providers.{name}.base_url"), &provider.base_url)?;
        let call = match provider.api {
            Api::OpenaiCompletions => "/chat/completions",
            Api::OpenaiResponses => "/responses",
            Api::AnthropicMessages => "/v1/messages",
        };
        // dsh knows the dialects of some services by finding their domain in the URL.
        let path = format!("/providers/{name}/{}", base.domain().unwrap_or("address"));
        self.add(
            &format!("{path}{call}"),
            Kind::Model,
            below(&base, call),
            &key_header(provider.api, key)?,
        );
        Ok(Provider { base_url: services_url(&path), ..provider.clone() })
    }

    fn add_server(&mut self, server: &McpServer) -> Result<McpServer, RouteError> {
        if server.url.is_empty() {
            return Ok(server.clone());
        }
        let (name, path) =
            (format!("the MCP server {}", server.name), format!("/mcp/{}", server.name));
        let headers = server.headers.iter().map(|(key, value)| header(&name, key, value.expose()));
        let headers = headers.collect::<Result<_, _>>()?;
        self.add(&path, Kind::Mcp, parse(&name, server.url.expose())?, &headers);
        let url = Secret::new(services_url(&path));
        Ok(McpServer { url, headers: Default::default(), ..server.clone() })
    }

    fn add(&mut self, path: &str, kind: Kind, url: Url, headers: &HeaderMap) {
        let is_local = is_loopback(&url);
        let client = if is_local { self.direct.clone() } else { self.outward.clone() };
        self.all.push(Route { path: path.to_owned(), kind, url, headers: headers.clone(), client });
    }
}

fn key_header(api: Api, key: Key) -> Result<HeaderMap, RouteError> {
    let header = |(variable, key): &(&str, String)| match api {
        Api::AnthropicMessages => header(variable, "x-api-key", key),
        _ => header(variable, "authorization", &format!("Bearer {key}")),
    };
    key.into_iter().map(header).collect()
}

fn header(source: &str, name: &str, value: &str) -> Result<(HeaderName, HeaderValue), RouteError> {
    let pair = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
    let (name, mut value) = pair.ok_or_else(|| RouteError::Header(source.to_owned()))?;
    value.set_sensitive(true);
    Ok((name, value))
}

fn parse(source: &str, text: &str) -> Result<Url, RouteError> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| RouteError::Url(source.to_owned()))
}

pub fn below(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(&format!("{}{path}", base.path().trim_end_matches('/')));
    url
}
