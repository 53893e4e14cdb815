//! An agent's instructions, MCP servers and providers, as a patch file for its dsh.

use std::io;
use std::path::PathBuf;

use serde_json::{Map, Value, json};

use super::lean;
use super::output::PROBLEM_PREFIX;
use super::plugin::{MODULES, Place, write_module};
use crate::config::{Agent, McpServer, ModelEntry, Provider, Providers};
use crate::sandbox::proxy::Routes;

pub const DEEPSEEK_KEY: &str = "DEEPSEEK_API_KEY";
/// dsh sends no request without a key, so a provider that wants none gets this variable and value.
pub const PLACEHOLDER_KEY: (&str, &str) = ("DSH_PLACEHOLDER_KEY", "none");
/// It holds the variables and headers of MCP servers.
const PRIVATE: u32 = 0o600;

/// Writes the patch and its plugins, and returns the path of the patch.
pub fn write(place: Place, agent: &Agent, providers: &Providers) -> io::Result<PathBuf> {
    let config = json!({
        "instructions": agent.instructions,
        "minimal": agent.preset == "minimal",
        "prefix": PROBLEM_PREFIX,
    });
    let mut plugins = Vec::new();
    let [_webhook, own @ ..] = &MODULES;
    for module in own {
        let (id, name) = (format!("dsh-relay-{}", module.name), write_module(place, module)?);
        plugins.push(json!({ "id": id, "name": name }));
    }
    // The agent's is first, so that it sees the problems of the others.
    plugins[0]["config"] = config;
    // Entries with the same label share that service, and no other entry sees it.
    let without_git = json!({ "subprocess": "dsh-relay-changes" });
    plugins[1]["isolate"] = without_git.clone();
    for server in &agent.mcp_servers {
        plugins.push(mcp_client(server)?);
    }
    let mut rows = vec![json!({ "insert": plugins })];
    rows.push(json!({ "id": "workspace-changes", "isolate": without_git }));
    rows.extend(lean::left_out(agent).map(|id| json!({ "id": id, "disabled": true })));
    if !providers.is_empty() {
        let providers: Map<_, _> =
            providers.iter().map(|(name, it)| (name.clone(), provider(it))).collect();
        rows.push(json!({ "id": "llm-pi-ai", "config": { "providers": providers } }));
    }
    if providers.contains_key(&agent.provider) {
        let config = json!({ "provider": agent.provider, "model": agent.model });
        rows.push(json!({ "id": "agent-default-model", "config": config }));
        // Without the config editor, `session/selectModel` saves no default. One would outlive its provider.
        rows.push(json!({ "id": "session-controller", "isolate": { "configEditor": true } }));
    }
    if agent.is_sandboxed() {
        rows.push(
            json!({ "id": "web-deepseek-api", "config": { "apiKeyEnv": DEEPSEEK_KEY, "baseURL": Routes::tools_url() } }),
        );
    }
    place.write(&format!("agent-{}.yml", agent.id), &format!("{:#}\n", Value::Array(rows)), PRIVATE)
}

/// The variable with the key of that provider, which is empty for dsh's default. `None` if it needs no key,
/// or is not one that the relay knows.
pub fn key_variable<'a>(provider: &str, providers: &'a Providers) -> Option<&'a str> {
    match providers.get(provider) {
        Some(provider) => Some(&*provider.api_key_env).filter(|variable| !variable.is_empty()),
        None => matches!(provider, "" | "deepseek-official").then_some(DEEPSEEK_KEY),
    }
}

fn mcp_client(
    McpServer { name, command, args, env, url, headers }: &McpServer,
) -> io::Result<Value> {
    let config = if url.is_empty() {
        // Relative paths among the arguments then mean what they do everywhere else in the settings.
        let cwd = std::env::current_dir()?;
        let (command, cwd) = (command.to_string_lossy(), cwd.to_string_lossy());
        json!({ "transport": "stdio", "serverName": name, "command": command, "args": args, "env": env, "cwd": cwd })
    } else {
        json!({ "transport": "streamable-http", "serverName": name, "url": url, "headers": headers })
    };
    Ok(
        json!({ "id": format!("dsh-relay-mcp-{name}"), "name": "@deepseek-ai/dsh-mcp-client", "config": config }),
    )
}

fn provider(Provider { api, base_url, api_key_env, models }: &Provider) -> Value {
    let model = |entry: &ModelEntry| {
        let mut model = Map::from_iter([("id".to_owned(), entry.id().into())]);
        if let ModelEntry::Sized { context_window, max_tokens, .. } = entry {
            for (key, size) in [("contextWindow", context_window), ("maxTokens", max_tokens)] {
                model.extend(size.map(|size| (key.to_owned(), size.get().into())));
            }
        }
        model
    };
    let key = if api_key_env.is_empty() { PLACEHOLDER_KEY.0 } else { api_key_env };
    let models: Vec<_> = models.iter().map(model).collect();
    json!({ "api": api, "baseURL": base_url, "apiKeyEnv": key, "models": models })
}
