//! Rules on the agents and the providers.

use std::collections::HashSet;

use super::check::{absolute, absolute_command, check_headers, require, web_url};
use super::{Agent, Config, ConfigError, McpServer, Provider, Providers};
use crate::domain::context::{PLAIN_ID_RULE, is_plain_id};

/// dsh's limit.
const MAX_SERVER_NAME: usize = 32;

impl Config {
    pub(super) fn normalize_agents(&mut self) -> Result<(), ConfigError> {
        let all = [&mut self.agent].into_iter().chain(&mut self.agents);
        for (place, agent) in places().zip(all) {
            absolute(&format!("{place}.workspace"), &mut agent.workspace)?;
            for patch in &mut agent.patches {
                absolute(&format!("{place}.patches"), patch)?;
            }
            for path in &mut agent.sandbox.read_only {
                absolute(&format!("{place}.sandbox.read_only"), path)?;
            }
            for server in &mut agent.mcp_servers {
                absolute_command(&format!("{place}.mcp_servers"), &mut server.command)?;
            }
            complete_model(agent, &self.providers);
        }
        Ok(())
    }

    pub(super) fn check_agents(&self) -> Result<(), ConfigError> {
        let rule = "is always \"default\"; other agents go in [[agents]]";
        require(self.agent.id.is_default(), "agent.id", rule)?;
        if !self.agents.is_empty() {
            require(self.dsh.enabled, "agents", "need dsh.enabled")?;
            let is_free = self.a2a.base_path.split('/').nth(1) != Some("agents");
            require(is_free, "a2a.base_path", "is the path of [[agents]]")?;
        }
        let mut seen = HashSet::new();
        for (place, agent) in places().zip([&self.agent].into_iter().chain(&self.agents)) {
            // Ids name folders, and some file systems ignore case.
            let (id, rule) =
                (agent.id.as_str(), "must be set, and differ from \"default\" and every other id");
            require(seen.insert(id.to_lowercase()), &format!("{place}.id"), rule)?;
            require(is_plain_id(id), &format!("{place}.id"), PLAIN_ID_RULE)?;
            self.check_agent(&place, agent)?;
        }
        self.providers.iter().try_for_each(|(name, provider)| check_provider(name, provider))
    }

    fn check_agent(&self, place: &str, agent: &Agent) -> Result<(), ConfigError> {
        let key = |name| format!("{place}.{name}");
        require(!agent.name.trim().is_empty(), &key("name"), "must not be empty")?;
        self.check_sandbox(place, agent)?;
        self.check_repo_of(place, agent)?;
        require(
            !self.tasks.gcs.archive_workspace || agent.workspace.as_os_str().is_empty(),
            "tasks.gcs.archive_workspace",
            &format!(
                "cannot be set together with {place}.workspace, which belongs to no one context"
            ),
        )?;
        let is_attached = agent.id.is_default() && !self.dsh.url.is_empty();
        for (name, is_set) in [
            ("instructions", !agent.instructions.is_empty()),
            ("mcp_servers", !agent.mcp_servers.is_empty()),
            ("rules", !agent.rules.is_empty()),
            ("patches", !agent.patches.is_empty()),
            ("provider", self.providers.contains_key(&agent.provider)),
        ] {
            let rule = "needs a dsh that the relay launches, and dsh.url attaches to a running one";
            require(!(is_attached && is_set), &key(name), rule)?;
        }
        let mut names = HashSet::new();
        for (index, server) in agent.mcp_servers.iter().enumerate() {
            let place = format!("{place}.mcp_servers[{index}]");
            check_server(&place, server)?;
            require(
                names.insert(&server.name),
                &format!("{place}.name"),
                "is that of an earlier server",
            )?;
        }
        Ok(())
    }
}

/// How errors name `[agent]`, and then each of `[[agents]]`.
fn places() -> impl Iterator<Item = String> {
    ["agent".to_owned()].into_iter().chain((0..).map(|index| format!("agents[{index}]")))
}

/// With `[providers]`, one of `provider` and `model` is enough.
fn complete_model(agent: &mut Agent, providers: &Providers) {
    let mut offered = providers
        .iter()
        .flat_map(|(name, provider)| provider.models.iter().map(move |model| (name, model.id())));
    let found = offered.find(|(provider, model)| match (&*agent.provider, &*agent.model) {
        ("", wanted) => wanted == *model,
        (wanted, "") => wanted == *provider,
        _ => false,
    });
    if let Some((provider, model)) = found {
        (agent.provider, agent.model) = (provider.clone(), model.to_owned());
    }
}

fn check_server(place: &str, server: &McpServer) -> Result<(), ConfigError> {
    let McpServer { name, command, args, env, url, headers } = server;
    let rule = format!("must be 1 to {MAX_SERVER_NAME} of A-Z, a-z, 0-9, - and _");
    require(is_plain_id(name) && name.len() <= MAX_SERVER_NAME, &format!("{place}.name"), &rule)?;
    let rule = "needs either command, with any args and env, or url, with any headers";
    if url.is_empty() {
        return require(!command.as_os_str().is_empty() && headers.is_empty(), place, rule);
    }
    require(command.as_os_str().is_empty() && args.is_empty() && env.is_empty(), place, rule)?;
    let key = format!("{place}.url");
    let url = web_url(&key, url.expose())?;
    // dsh refuses such a URL, and quotes it in the error.
    let rule = "must not hold a user or a password; send those in headers";
    require(url.username().is_empty() && url.password().is_none(), &key, rule)?;
    check_headers(&format!("{place}.headers"), headers)
}

fn check_provider(name: &str, provider: &Provider) -> Result<(), ConfigError> {
    let key = |field| format!("providers.{name}.{field}");
    require(is_plain_id(name), "providers", &format!("a name {PLAIN_ID_RULE}"))?;
    web_url(&key("base_url"), &provider.base_url)?;
    let variable = &provider.api_key_env;
    require(
        variable.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'),
        &key("api_key_env"),
        "must be the name of a variable, not the key itself",
    )?;
    let rule = "must not begin with DSH_RELAY_ or LANGFUSE_, since dsh does not get those";
    require(!crate::dsh::process::is_own_secret(variable), &key("api_key_env"), rule)?;
    let has_models =
        !provider.models.is_empty() && provider.models.iter().all(|model| !model.id().is_empty());
    require(has_models, &key("models"), "must list the id of at least one model")
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const LOCAL: &str = "[providers.local]\nbase_url = 'http://127.0.0.1/v1'\nmodels = ['small', { id = 'large', max_tokens = 9 }]";

    fn checked(file: &str) -> Result<Config, ConfigError> {
        let mut config = crate::config::load::parse(Path::new("c"), file.as_bytes(), [])?;
        config.normalize()?;
        config.check_agents().map(|()| config)
    }

    #[test]
    fn an_agent_needs_only_an_id_and_one_of_provider_and_model() {
        let agent = |id, choice| format!("{{ id = '{id}', {choice} }}");
        let file = format!(
            "agents = [{}, {}]\n{LOCAL}",
            agent("a", "provider = 'local'"),
            agent("b", "model = 'large'")
        );
        let agents = checked(&file).unwrap().agents;
        let chosen: Vec<_> = agents.iter().map(|a| [&a.name, &a.provider, &a.model]).collect();
        assert_eq!(chosen, [["a", "local", "small"], ["b", "local", "large"]]);
    }

    #[test]
    fn each_mistake_is_named_and_no_secret_is_repeated() {
        let server = |keys| format!("agent.mcp_servers = [{{ {keys} }}]");
        let rule = |keys| format!("agent.rules = [{{ {keys} }}]");
        let sandbox = |key| format!("[[agents]]\nid = 'a'\nsandbox.{key}");
        for (file, named) in [
            (sandbox("allow_hosts = ['https://a.org']"), "no scheme or path"),
            (sandbox("allow_hosts = ['10.0.0.5']"), "needs a port"),
            (sandbox("read_only = ['/']"), "agents[0].sandbox.read_only"),
            (sandbox("env = { 'A=B' = '98765' }"), "agents[0].sandbox.env"),
            (sandbox("processes = 0"), "agents[0].sandbox.processes"),
            ("agent.sandbox.allow_hosts = ['a.org']".into(), "agent.sandbox.enabled"),
            ("dsh.url = 'http://127.0.0.1'\nagent.sandbox.enabled = true".into(), "remove dsh.url"),
            ("[[agents]]\nname = 'a'".into(), "agents[0].id: must be set"),
            ("[[agents]]\nid = 'Default'".into(), "agents[0].id"),
            ("[[agents]]\nid = '../a'".into(), "agents[0].id: must be 1 to"),
            (rule("decision = 'deny'"), "agent.rules[0]: needs tool, command or arguments"),
            (rule("command = 'git push'"), "missing field `decision`"),
            (rule("command = 'git *', decision = 'deny'"), "command must be a program's name"),
            (rule("command = ' ', decision = 'deny'"), "command must be a program's name"),
            (rule("arguments = '(', decision = 'deny'"), "unclosed group"),
            (rule("tool = '[', decision = 'deny'"), "agent.rules[0]: tool"),
            (
                format!("dsh.url = 'http://127.0.0.1'\n{}", rule("tool = '*', decision = 'ask'")),
                "agent.rules: needs a dsh that the relay launches",
            ),
            ("agent.id = 'a'".into(), "agent.id"),
            ("agent.answers = 'all'".into(), "`whole` or `deltas`"),
            ("dsh.url = 'http://127.0.0.1'\nagent.instructions = 'x'".into(), "agent.instructions"),
            (server("name = 'a b', command = 'c'"), "mcp_servers[0].name"),
            (server("name = 'a'"), "needs either command"),
            (server("name = 'a', command = 'c', url = 'http://98765'"), "needs either command"),
            (server("name = 'a', url = '98765'"), "mcp_servers[0].url"),
            (server("name = 'a', url = 'http://me:98765@a'"), "send those in headers"),
            ("[providers.a]\nbase_url = 'http://a'".into(), "providers.a.models"),
            (format!("{LOCAL}\napi_key_env = 'sk-98765'"), "not the key itself"),
            (LOCAL.replace("max_tokens", "tokens"), "context_window and max_tokens"),
        ] {
            let error = checked(&file).unwrap_err().to_string();
            assert!(error.contains(named) && !error.contains("98765"), "{file}: {error}");
        }
    }
}
