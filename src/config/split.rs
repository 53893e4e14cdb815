//! The two kinds of settings of a running relay: those fixed at its start, and those that SIGHUP reloads.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::watch;

use super::{
    A2a, Agent, Auth, Cluster, Config, Dsh, Journal, Langfuse, Limits, Log, Mirror, Otlp,
    Providers, Server, Tasks, Token, Traces, Workers,
};

/// The settings that only a restart changes.
#[derive(Clone, Debug, PartialEq)]
pub struct Frozen {
    pub file: PathBuf,
    pub data_dir: PathBuf,
    pub server: Server,
    pub dsh: Dsh,
    pub workers: Workers,
    pub agent: Agent,
    pub agents: Vec<Agent>,
    pub providers: Providers,
    pub a2a: A2a,
    pub tasks: Tasks,
    pub cluster: Cluster,
    pub limits: Limits,
    pub log: Log,
    pub proxy_authenticates: bool,
    pub allow_agents: bool,
}

/// The settings that SIGHUP reloads: the tokens, the journal and its sinks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reloadable {
    pub tokens: Vec<Token>,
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
            dsh,
            workers,
            agent,
            agents,
            providers,
            a2a,
            tasks,
            cluster,
            journal,
            mirror,
            langfuse,
            otlp,
            traces,
            limits,
            auth,
            log,
        } = self;
        let Auth { proxy_authenticates, allow_agents, tokens } = auth;
        (
            Frozen {
                file,
                data_dir,
                server,
                dsh,
                workers,
                agent,
                agents,
                providers,
                a2a,
                tasks,
                cluster,
                limits,
                log,
                proxy_authenticates,
                allow_agents,
            },
            Reloadable { tokens, journal, mirror, langfuse, otlp, traces },
        )
    }
}

impl Frozen {
    /// `[agent]`, and then `[[agents]]`.
    pub fn all_agents(&self) -> impl Iterator<Item = &Agent> {
        [&self.agent].into_iter().chain(&self.agents)
    }
}

impl Reloadable {
    pub fn exports_traces(&self) -> bool {
        self.langfuse.is_on() || !self.otlp.endpoint.is_empty()
    }
}
