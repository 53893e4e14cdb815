//! The two kinds of settings of a running relay: those fixed at its start, and those that SIGHUP reloads.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::watch;

use super::{
    A2a, Agent, Auth, Cluster, Config, ConfigError, Dsh, Grpc, Journal, Langfuse, Limits, Log,
    Mirror, Otlp, Providers, Repo, Retention, Rule, Server, Tasks, Traces, Workers,
};
use crate::ids::AgentId;

/// The settings that only a restart changes.
#[derive(Clone, Debug, PartialEq)]
pub struct Frozen {
    pub file: PathBuf,
    pub data_dir: PathBuf,
    pub server: Server,
    pub grpc: Grpc,
    pub dsh: Dsh,
    pub workers: Workers,
    pub agent: Agent,
    pub agents: Vec<Agent>,
    pub providers: Providers,
    pub repos: Vec<Repo>,
    pub a2a: A2a,
    pub tasks: Tasks,
    pub cluster: Cluster,
    pub limits: Limits,
    pub log: Log,
    pub proxy_authenticates: bool,
    pub allow_agents: bool,
}

/// The settings that SIGHUP reloads: the callers, the tool rules, the journal and its sinks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reloadable {
    /// Its two flags are read from [`Frozen`].
    pub auth: Auth,
    pub rules: BTreeMap<AgentId, Vec<Rule>>,
    pub retention: Retention,
    pub journal: Journal,
    pub mirror: Mirror,
    pub langfuse: Langfuse,
    pub otlp: Otlp,
    pub traces: Traces,
}

/// The reloadable settings as they are now, with notice of each reload.
pub type LiveSettings = watch::Receiver<Arc<Reloadable>>;

impl Config {
    pub fn split(self) -> (Frozen, Reloadable) {
        let Self {
            file,
            data_dir,
            server,
            grpc,
            dsh,
            workers,
            mut agent,
            mut agents,
            providers,
            repos,
            a2a,
            tasks,
            cluster,
            journal,
            retention,
            mirror,
            langfuse,
            otlp,
            traces,
            limits,
            auth,
            log,
        } = self;
        let Auth { proxy_authenticates, allow_agents, .. } = auth;
        let all = [&mut agent].into_iter().chain(&mut agents);
        let rules = all.map(|agent| (agent.id.clone(), std::mem::take(&mut agent.rules))).collect();
        (
            Frozen {
                file,
                data_dir,
                server,
                grpc,
                dsh,
                workers,
                agent,
                agents,
                providers,
                repos,
                a2a,
                tasks,
                cluster,
                limits,
                log,
                proxy_authenticates,
                allow_agents,
            },
            Reloadable { auth, rules, retention, journal, mirror, langfuse, otlp, traces },
        )
    }

    /// These settings with the callers, the rules and the prices of `newer`, checked together. A running relay
    /// keeps its agents, so what fits only the new file's would not hold.
    pub fn check_reload(&self, newer: &Self) -> Result<(), ConfigError> {
        let mut running =
            Self { auth: newer.auth.clone(), traces: newer.traces.clone(), ..self.clone() };
        running.agent.rules = newer.agent.rules.clone();
        running.check_agents()?;
        running.check_auth()
    }
}

impl Frozen {
    /// `[agent]`, and then `[[agents]]`.
    pub fn all_agents(&self) -> impl Iterator<Item = &Agent> {
        [&self.agent].into_iter().chain(&self.agents)
    }
}

impl Reloadable {
    pub fn rules_of(&self, agent: &AgentId) -> &[Rule] {
        self.rules.get(agent).map_or(&[], Vec::as_slice)
    }

    pub fn exports_traces(&self) -> bool {
        self.langfuse.is_on() || !self.otlp.endpoint.is_empty()
    }
}
