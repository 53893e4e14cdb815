//! Rules on values that their types do not express.

use std::collections::BTreeMap;
use std::path::PathBuf;

use hyper::http::uri::Authority;
use reqwest::header::{HeaderName, HeaderValue};
use url::Url;

use super::{Cluster, Config, ConfigError, Gcs, Grpc, StoreKind, Tasks, Traces, Workers};
use crate::secret::Secret;

impl Config {
    /// Makes paths absolute and gives URLs one spelling.
    pub(super) fn normalize(&mut self) -> Result<(), ConfigError> {
        if self.data_dir.as_os_str().is_empty() {
            let platform = dirs::data_dir().ok_or_else(|| {
                ConfigError::value("data_dir", "must be set, since this user has no home folder")
            })?;
            self.data_dir = platform.join("dsh-relay");
        }
        absolute("data_dir", &mut self.data_dir)?;
        absolute("--config", &mut self.file)?;
        absolute("dsh.home", &mut self.dsh.home)?;
        self.normalize_agents()?;
        absolute("tasks.gcs.key_file", &mut self.tasks.gcs.key_file)?;
        absolute_command("dsh.command", &mut self.dsh.command)?;
        for (key, url) in [
            ("server.public_url", &mut self.server.public_url),
            ("tasks.gcs.endpoint", &mut self.tasks.gcs.endpoint),
            ("cluster.advertise_url", &mut self.cluster.advertise_url),
        ] {
            if !url.is_empty() {
                *url = web_url(key, url)?.as_str().trim_end_matches('/').to_owned();
            }
        }
        self.tasks.gcs.prefix = self.tasks.gcs.prefix.trim_matches('/').to_owned();
        for origin in &mut self.server.allowed_origins {
            *origin = web_url("server.allowed_origins", origin)?.origin().ascii_serialization();
        }
        self.a2a.base_path = format!("/{}", self.a2a.base_path.trim_matches('/'));
        Ok(())
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        let path = &self.a2a.base_path;
        let plain = |c: char| c.is_ascii_alphanumeric() || "/-_.".contains(c);
        require(path.len() > 1 && path.chars().all(plain), "a2a.base_path", "must be like /a2a")?;
        let is_taken = matches!(
            path.split('/').nth(1),
            Some("dsh" | "console" | "admin" | "webhooks" | "healthz" | "readyz" | "metrics")
        );
        require(!is_taken, "a2a.base_path", "is the path of other routes")?;
        if !self.dsh.url.is_empty() {
            web_url("dsh.url", self.dsh.url.expose())?;
            let is_unused = !self.dsh.command.as_os_str().is_empty() && self.agents.is_empty();
            require(!is_unused, "dsh.url", "cannot be set together with dsh.command")?;
        }
        for (key, limit) in [
            ("workers.max", self.workers.max),
            ("workers.replace_after_sessions", self.workers.replace_after_sessions),
            ("limits.body_bytes", self.limits.body_bytes),
            ("limits.open_streams", self.limits.open_streams),
            ("limits.open_webhooks", self.limits.open_webhooks),
            ("limits.live_sessions", self.limits.live_sessions),
            ("limits.requests_per_minute", self.limits.requests_per_minute as usize),
            ("limits.running_tasks", self.limits.running_tasks),
            ("limits.open_sockets", self.limits.open_sockets),
            ("limits.socket_buffer_bytes", self.limits.socket_buffer_bytes),
        ] {
            require((1..=1 << 30).contains(&limit), key, "must be 1 to 1073741824")?;
        }
        require(
            self.limits.body_memory_bytes >= 1 << 20,
            "limits.body_memory_bytes",
            "must be at least 1048576",
        )?;
        require(
            !self.retention.has_zero(),
            "retention",
            "must have no time of 0; \"\" keeps for ever",
        )?;
        self.check_grpc()?;
        self.check_workers()?;
        self.check_repos()?;
        self.check_agents()?;
        self.check_tracing()?;
        self.check_stores()?;
        self.check_cluster()?;
        self.check_auth()
    }

    fn check_grpc(&self) -> Result<(), ConfigError> {
        let Grpc { port, public_url } = &self.grpc;
        let is_free = port.is_none_or(|port| port == 0 || port != self.server.port);
        require(is_free, "grpc.port", "must differ from server.port")?;
        if public_url.is_empty() {
            return Ok(());
        }
        require(port.is_some(), "grpc.port", "must be set, as grpc.public_url is")?;
        let has_port = public_url.parse::<Authority>().is_ok_and(|it| it.port().is_some());
        let is_fit = has_port || web_url("", public_url).is_ok();
        require(is_fit, "grpc.public_url", "must be like agent.example:443")
    }

    fn check_workers(&self) -> Result<(), ConfigError> {
        let Workers { max, hang_timeout, linger, .. } = self.workers;
        let has_room = max > 1 || self.agents.is_empty() || !self.dsh.url.is_empty();
        let rule = "must be at least 2 with [[agents]], since the default agent keeps one";
        require(has_room, "workers.max", rule)?;
        let rule = "must be at least 5s, since an idle dsh is heard from only every two seconds";
        require(hang_timeout.as_secs() >= 5, "workers.hang_timeout", rule)?;
        require(linger.as_secs() <= 30 * 86_400, "workers.linger", "must be at most 30d")
    }

    fn check_stores(&self) -> Result<(), ConfigError> {
        let Tasks { store, keep_content, redis, gcs } = &self.tasks;
        let rule = "needs tasks.store = \"redis\" or \"gcs\"";
        require(!keep_content || store.is_remote(), "tasks.keep_content", rule)?;
        if *store == StoreKind::Redis {
            redis_url("tasks.redis.url", redis.url.expose())?;
            require(redis.ttl_seconds > 0, "tasks.redis.ttl_seconds", "must be at least 1")?;
        }
        if *store != StoreKind::Gcs && !gcs.archive_workspace {
            return Ok(());
        }
        let Gcs { bucket, key_file, application_default, endpoint, .. } = gcs;
        require(!bucket.is_empty(), "tasks.gcs.bucket", "must be set")?;
        let has_key = !key_file.as_os_str().is_empty();
        let rule = "cannot be set together with tasks.gcs.application_default";
        require(!(has_key && *application_default), "tasks.gcs.key_file", rule)?;
        require(
            has_key || *application_default || !endpoint.is_empty(),
            "tasks.gcs",
            "choose credentials: key_file, application_default = true, or an endpoint that needs none",
        )?;
        for pattern in &gcs.archive_exclude {
            globset::Glob::new(pattern).map_err(|error| {
                ConfigError::value("tasks.gcs.archive_exclude", error.to_string())
            })?;
        }
        Ok(())
    }

    fn check_cluster(&self) -> Result<(), ConfigError> {
        let Cluster { redis_url: url, advertise_url, secret, .. } = &self.cluster;
        if !self.cluster.is_on() {
            let is_unset = advertise_url.is_empty() && secret.is_empty();
            return require(
                is_unset,
                "cluster.redis_url",
                "must be set, as the rest of [cluster] is",
            );
        }
        redis_url("cluster.redis_url", url.expose())?;
        web_url("cluster.advertise_url", advertise_url)?;
        require(
            secret.expose().len() >= 16 && is_sendable(secret.expose()),
            "cluster.secret",
            "must be at least 16 ASCII characters without spaces",
        )?;
        let rule = "must be \"redis\" or \"gcs\" in a cluster, so that the nodes share it";
        require(self.tasks.store.is_remote(), "tasks.store", rule)
    }

    fn check_tracing(&self) -> Result<(), ConfigError> {
        if self.langfuse.is_on() {
            web_url(
                "langfuse.base_url, LANGFUSE_BASE_URL or LANGFUSE_HOST",
                &self.langfuse.base_url,
            )?;
        }
        if !self.otlp.endpoint.is_empty() {
            web_url("otlp.endpoint", &self.otlp.endpoint)?;
        }
        check_headers("otlp.headers", &self.otlp.headers)?;
        let Traces { environment, max_payload_bytes, trace_name, prices, .. } = &self.traces;
        let plain = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-' || b == b'_';
        let rule = "must be at most 40 of a-z, 0-9, - and _";
        require(
            environment.len() <= 40 && environment.bytes().all(plain),
            "traces.environment",
            rule,
        )?;
        // A root span holds four payloads, and Langfuse takes 5 MB at a time.
        require(
            (64..=1 << 20).contains(max_payload_bytes),
            "traces.max_payload_bytes",
            "must be 64 to 1048576",
        )?;
        require(!trace_name.is_empty(), "traces.trace_name", "must not be empty")?;
        let amounts = prices
            .values()
            .flat_map(|p| [Some(p.input), Some(p.output), p.cache_read, p.cache_write]);
        require(
            amounts.flatten().all(|amount| amount.is_finite() && amount >= 0.0),
            "traces.prices",
            "must not be negative",
        )
    }
}

pub(super) fn require(holds: bool, key: &str, problem: &str) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError::value(key, problem)) }
}

pub(super) fn is_sendable(secret: &str) -> bool {
    secret.bytes().all(|byte| byte.is_ascii_graphic())
}

fn redis_url(key: &str, text: &str) -> Result<(), ConfigError> {
    let rule = "must be a URL like redis://host:6379/0, rediss://… or unix:///path";
    require(redis::Client::open(text).is_ok(), key, rule)
}

pub(super) fn web_url(key: &str, text: &str) -> Result<Url, ConfigError> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| ConfigError::value(key, "must be a URL that starts with http:// or https://"))
}

pub(super) fn absolute(key: &str, path: &mut PathBuf) -> Result<(), ConfigError> {
    if let (Ok(rest), Some(home)) = (path.strip_prefix("~"), dirs::home_dir()) {
        *path = home.join(rest);
    }
    if !path.as_os_str().is_empty() {
        *path = std::path::absolute(&*path)
            .map_err(|error| ConfigError::value(key, error.to_string()))?;
    }
    Ok(())
}

/// A bare name is looked up on PATH.
pub(super) fn absolute_command(key: &str, command: &mut PathBuf) -> Result<(), ConfigError> {
    if command.components().count() > 1 { absolute(key, command) } else { Ok(()) }
}

pub(super) fn check_headers(
    key: &str,
    headers: &BTreeMap<String, Secret>,
) -> Result<(), ConfigError> {
    let is_valid = |(name, value): (&String, &Secret)| {
        HeaderName::try_from(name).is_ok() && HeaderValue::try_from(value.expose()).is_ok()
    };
    require(headers.iter().all(is_valid), key, "has a name or a value that HTTP does not allow")
}
