//! The settings of the agents, and of the providers of their models.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Rule, Sandbox, or_empty};
use crate::a2a::Answers;
use crate::a2a::card::Skill;
use crate::ids::AgentId;
use crate::secret::Secret;

/// `[agent]`, or one of `[[agents]]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    #[serde(skip_serializing_if = "AgentId::is_default")]
    pub id: AgentId,
    pub name: String,
    pub description: String,
    pub version: String,
    pub skills: Vec<Skill>,
    pub extended_skills: Vec<Skill>,
    pub preset: String,
    pub provider: String,
    pub model: String,
    pub workspace: PathBuf,
    pub repo: String,
    pub approvals: Approvals,
    #[serde(with = "or_empty")]
    pub answers: Option<Answers>,
    pub unattended: bool,
    pub instructions: String,
    pub mcp_servers: Vec<McpServer>,
    /// Empty in [`super::Frozen`], since SIGHUP reloads them.
    pub rules: Vec<Rule>,
    pub patches: Vec<PathBuf>,
    pub sandbox: Sandbox,
    #[serde(with = "humantime_serde")]
    pub request_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub foreign_request_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub job_timeout: Duration,
}

impl Default for Agent {
    fn default() -> Self {
        Self {
            id: AgentId::Default,
            name: "dsh".to_owned(),
            description: "DeepSeek Harness, a coding agent".to_owned(),
            version: "1.0.0".to_owned(),
            skills: vec![Skill {
                id: "code".to_owned(),
                name: "Coding".to_owned(),
                description: "Reads, writes and runs code in a workspace".to_owned(),
                tags: vec!["code".to_owned()],
                examples: Vec::new(),
            }],
            extended_skills: Vec::new(),
            preset: String::new(),
            provider: String::new(),
            model: String::new(),
            workspace: PathBuf::new(),
            repo: String::new(),
            approvals: Approvals::Ask,
            answers: None,
            unattended: false,
            instructions: String::new(),
            mcp_servers: Vec::new(),
            rules: Vec::new(),
            patches: Vec::new(),
            sandbox: Sandbox::default(),
            request_timeout: Duration::from_hours(24),
            foreign_request_timeout: Duration::from_mins(1),
            job_timeout: Duration::from_mins(5),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Approvals {
    Ask,
    Allow,
    Reject,
}

/// Either a command with its arguments and variables, or a URL with its headers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct McpServer {
    pub name: String,
    pub command: PathBuf,
    pub args: Vec<String>,
    pub env: BTreeMap<String, Secret>,
    pub url: Secret,
    pub headers: BTreeMap<String, Secret>,
}

pub type Providers = BTreeMap<String, Provider>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Provider {
    pub api: Api,
    pub base_url: String,
    /// Empty for a server that wants no key.
    pub api_key_env: String,
    pub models: Vec<ModelEntry>,
}

/// Serialized as dsh names them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Api {
    #[default]
    #[serde(alias = "openai")]
    OpenaiCompletions,
    OpenaiResponses,
    #[serde(alias = "anthropic")]
    AnthropicMessages,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a model's id, or a table with id and any of context_window and max_tokens"
)]
pub enum ModelEntry {
    Id(String),
    Sized { id: String, context_window: Option<NonZeroU32>, max_tokens: Option<NonZeroU32> },
}

impl ModelEntry {
    pub fn id(&self) -> &str {
        let (Self::Id(id) | Self::Sized { id, .. }) = self;
        id
    }
}
