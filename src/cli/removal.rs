//! `dsh-relay prune` and `dsh-relay erase`

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use indicatif::HumanBytes;
use reqwest::Method;
use serde::Serialize;

use super::remote::{Location, Remote, RemoteError, agent_id};
use crate::actors::retention::{Erasure, Report};
use crate::config::{self, Retention};
use crate::ids::{AgentId, CallerId};
use crate::services::removal::{ERASE_PATH, PRUNE_PATH, Pruning};

#[derive(clap::Args)]
pub struct Prune {
    /// Only show what would go
    #[arg(long)]
    dry_run: bool,
    /// Remove the tasks that ended longer ago than this, such as 90d [default: retention.tasks]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    tasks: Option<Duration>,
    /// Remove the contexts that have been idle for longer than this [default: retention.workspaces]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    workspaces: Option<Duration>,
    /// Remove the audit entries that are older than this [default: retention.audit]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    audit: Option<Duration>,
    #[command(flatten)]
    relay: Location,
}

#[derive(clap::Args)]
pub struct Erase {
    /// The name of a token, oidc:NAME, or "" for the caller of a relay without tokens
    caller: String,
    /// Only this context, and not all that the caller has
    #[arg(long, value_name = "ID")]
    context: Option<String>,
    /// Only at this agent [default: all, or for a context "default"]
    #[arg(long, value_name = "ID", value_parser = agent_id)]
    agent: Option<AgentId>,
    /// Confirms it, since it cannot be undone
    #[arg(long, required = true)]
    yes: bool,
    #[command(flatten)]
    relay: Location,
}

pub async fn prune(arguments: Prune, config_file: Option<&Path>) -> Result<ExitCode, RemoteError> {
    let Prune { dry_run, tasks, workspaces, audit, relay } = arguments;
    let [tasks, workspaces, audit] = [tasks, workspaces, audit].map(|time| time.map(Into::into));
    let mut times = Retention { tasks, workspaces, audit };
    // So that a change can be tried before the relay has read it. Another relay has other settings.
    if relay.is_from_settings() {
        times = times.or(config::load(config_file)?.retention);
    }
    let Retention { tasks, workspaces, audit } = times;
    let pruning = Pruning { dry_run, tasks, workspaces, audit };
    let report = post(&Remote::new(relay, config_file)?, PRUNE_PATH, &pruning).await?;
    if dry_run {
        let tasks =
            report.first_tasks.iter().map(|it| ("task", it.id.as_str(), &it.caller, &it.agent));
        let contexts = report
            .first_contexts
            .iter()
            .map(|it| ("context", it.id.as_str(), &it.caller, &it.agent));
        for (kind, id, caller, agent) in tasks.chain(contexts) {
            println!("{kind} {id:?} of {:?} at {agent}", caller.as_stored());
        }
        let unnamed = report.tasks + report.contexts
            - (report.first_tasks.len() + report.first_contexts.len()) as u64;
        if unnamed > 0 {
            println!("and {unnamed} more");
        }
    }
    Ok(summarize(if dry_run { "would remove" } else { "removed" }, &report))
}

pub async fn erase(arguments: Erase, config_file: Option<&Path>) -> Result<ExitCode, RemoteError> {
    let Erase { caller, context, agent, relay, .. } = arguments;
    let erasure = Erasure {
        caller: CallerId::from_stored(&caller),
        agent,
        context_id: context.map(Into::into),
    };
    let report = post(&Remote::new(relay, config_file)?, ERASE_PATH, &erasure).await?;
    if report.tasks + report.contexts == 0 && report.problems.is_empty() {
        eprintln!(
            "the relay had no such task or context; check the caller's name, --context and --agent"
        );
    }
    Ok(summarize("erased", &report))
}

async fn post(remote: &Remote, path: &str, query: &impl Serialize) -> Result<Report, RemoteError> {
    let response = remote.send(remote.request(Method::POST, path).query(query)).await?;
    response.json().await.map_err(|error| remote.unreachable(&error))
}

fn summarize(verb: &str, report: &Report) -> ExitCode {
    let Report { tasks, contexts, files, audit_entries, bytes, problems, .. } = report;
    let size = HumanBytes(*bytes);
    println!(
        "{verb} {tasks} tasks, {contexts} contexts, {files} files and {audit_entries} audit entries ({size})"
    );
    problems.iter().for_each(|problem| eprintln!("error: {problem}"));
    if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
