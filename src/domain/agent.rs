//! An agent's profile: what is offered to callers, and the rules that its tasks follow.

use std::path::PathBuf;
use std::time::Duration;

use crate::a2a::Answers;
use crate::a2a::card::Skill;
use crate::config::{Agent, Approvals, Config, Frozen, Style};
use crate::domain::context::{Context, Namespace};
use crate::domain::rules::{DecidedBy, Ruling, Situation, decide};
use crate::domain::task::reply;
use crate::dsh::Model;
use crate::dsh::request::{Ask, Decision, Request, Verdict};
use crate::ids::{AgentId, CallerId, ContextId, SessionId};

/// One agent, as its card and the task rules need it.
#[derive(Clone, Debug)]
pub struct AgentProfile {
    pub id: AgentId,
    pub name: String,
    pub description: String,
    pub version: String,
    pub skills: Vec<Skill>,
    pub extended_skills: Vec<Skill>,
    pub style: Style,
    /// Each of these three is empty for dsh's default.
    pub preset: String,
    pub provider: String,
    pub model: String,
    pub workspaces: Workspaces,
    /// The names of the `[[repos]]` that it may have, and of the one that a new context gets unasked.
    pub repos: Vec<String>,
    pub default_repo: Option<String>,
    /// Workspaces are restored before a task and archived after it.
    pub archives_workspaces: bool,
    pub approvals: Approvals,
    /// `None` leaves it to the route.
    pub answers: Option<Answers>,
    /// No task waits for a reply.
    pub unattended: bool,
    /// How long a caller has to answer a request.
    pub request_timeout: Duration,
    /// How long a task waits behind a request of someone else's turn.
    pub foreign_request_timeout: Duration,
    /// How long a task waits for its background jobs.
    pub job_timeout: Duration,
    /// How long a task waits for dsh, or for its workspace's archive.
    pub outage_timeout: Duration,
    /// How many tasks may wait in a context, and how many messages in a task.
    pub queued_tasks: usize,
    /// `limits.inline_file_bytes`
    pub inline_file_bytes: u64,
}

/// Where an agent's sessions work.
#[derive(Clone, Debug)]
pub enum Workspaces {
    /// All in this folder.
    Shared(PathBuf),
    /// Each in a folder of its own inside this one.
    PerSession(PathBuf),
}

/// The agent needs a preset or a model that dsh lacks.
#[derive(Debug, thiserror::Error)]
#[error("{key}: dsh has no {wanted:?}; it offers {}", offered.join(", "))]
pub struct NotOffered {
    key: &'static str,
    wanted: String,
    offered: Vec<String>,
}

impl AgentProfile {
    pub fn find_preset(&self, offered: Vec<String>) -> Result<(), NotOffered> {
        match offered.contains(&self.preset) {
            true => Ok(()),
            false => Err(NotOffered { key: "agent.preset", wanted: self.preset.clone(), offered }),
        }
    }

    /// The first of dsh's models that fits the provider and the model, as far as those are set.
    pub fn find_model(&self, offered: &[Model]) -> Result<Model, NotOffered> {
        let fits = |wanted: &str, offered: &str| wanted.is_empty() || wanted == offered;
        let found = offered
            .iter()
            .find(|m| fits(&self.provider, &m.provider) && fits(&self.model, &m.model));
        found.cloned().ok_or_else(|| NotOffered {
            key: "agent.provider and agent.model",
            wanted: format!("{}/{}", self.provider, self.model).trim_matches('/').to_owned(),
            offered: offered
                .iter()
                .map(|model| format!("{}/{}", model.provider, model.model))
                .collect(),
        })
    }

    pub fn new_context(&self, owner: &CallerId, id: &ContextId, session_id: SessionId) -> Context {
        let workspace = match &self.workspaces {
            Workspaces::Shared(folder) => folder.clone(),
            Workspaces::PerSession(root) => root.join(session_id.as_str()),
        };
        Context {
            owner: owner.clone(),
            id: id.clone(),
            session_id,
            workspace,
            agent: self.id.clone(),
        }
    }

    pub fn namespace(&self, owner: &CallerId) -> Namespace {
        Namespace { owner: owner.clone(), agent: self.id.clone() }
    }

    /// The answer that the relay gives by itself, if it does not leave the request to a person.
    pub fn automatic_verdict(
        &self,
        request: &Request,
        unattended: bool,
    ) -> Option<(Verdict, DecidedBy)> {
        let Ask::Approval(approval) = &request.ask else {
            return unattended.then(|| (reply::decline_unattended(request), DecidedBy::Unattended));
        };
        let rule = approval.rule.as_ref().map(|finding| finding.decision);
        match decide(Situation { rule, dsh_asks: true, approvals: self.approvals, unattended }) {
            Ruling::Allow(cause) => Some((Verdict::Approval(Decision::AllowedOnce), cause)),
            Ruling::Deny(cause) => Some((Verdict::Approval(Decision::Rejected), cause)),
            Ruling::Ask => None,
        }
    }

    pub fn new(agent: &Agent, config: &Frozen) -> Self {
        let (agent, repos) = (agent.clone(), config.repos.iter());
        Self {
            repos: repos.filter(|it| it.is_for(&agent.id)).map(|it| it.name.clone()).collect(),
            default_repo: Some(agent.repo).filter(|name| !name.is_empty()),
            name: agent.name,
            description: agent.description,
            version: agent.version,
            skills: agent.skills,
            extended_skills: agent.extended_skills,
            // The plugin had one agent.
            style: if agent.id.is_default() { config.a2a.style } else { Style::Standard },
            id: agent.id,
            preset: agent.preset,
            provider: agent.provider,
            model: agent.model,
            workspaces: match agent.workspace {
                shared if !shared.as_os_str().is_empty() => Workspaces::Shared(shared),
                _ => Workspaces::PerSession(config.data_dir.join("workspaces")),
            },
            archives_workspaces: config.tasks.gcs.archive_workspace,
            approvals: agent.approvals,
            answers: agent.answers,
            unattended: agent.unattended,
            request_timeout: agent.request_timeout,
            foreign_request_timeout: agent.foreign_request_timeout,
            job_timeout: agent.job_timeout,
            outage_timeout: config.dsh.outage_timeout,
            queued_tasks: config.limits.queued_tasks,
            inline_file_bytes: config.limits.inline_file_bytes as u64,
        }
    }
}

impl Default for AgentProfile {
    fn default() -> Self {
        Self::new(&Agent::default(), &Config::default().split().0)
    }
}
