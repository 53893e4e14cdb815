//! The command line.

mod backfill;
mod client;
mod completions;
mod console;
mod doctor;
mod init;
mod remote;
mod removal;
mod send;
mod tasks;
mod token;
mod usage;
mod watch;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use url::Url;

use crate::app::{self, startup};
use crate::dsh::plugin;
use crate::{config, demo, sandbox};

#[derive(Parser)]
#[command(version, about = "Serves DeepSeek Harness (dsh) agents over A2A")]
struct Arguments {
    /// Settings file [default: ./config.toml, if there is one]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Run a real dsh against a scripted model, with no key and with data of its own
    #[arg(long)]
    demo: bool,
    /// With none, the relay serves
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Write a settings file for a team, and print its first two tokens
    Init,
    /// Make a token, and print it once with its lines for the settings file
    Token(token::Arguments),
    /// Send a message to a running relay and stream the answer
    Send(send::Arguments),
    /// List, read, cancel or follow your tasks on a running relay
    Tasks(tasks::Arguments),
    /// Show the tokens and dollars that were used: yours, or with an admin token everyone's
    Usage(usage::Arguments),
    /// Have the running relay remove now what [retention] no longer keeps
    Prune(removal::Prune),
    /// Have the running relay delete all that it stores of a caller, or of one context
    Erase(removal::Erase),
    /// Check dsh and everything configured, and say how to mend what fails
    Doctor,
    /// Write dsh's webhook plugin and its patch file, and print the path for dsh's --patch
    Hook {
        /// The relay, as dsh reaches it
        #[arg(long, value_name = "RELAY_BASE_URL", value_parser = base_url)]
        url: Url,
    },
    /// Have the running relay mirror the sessions that dsh already has
    Backfill(backfill::Arguments),
    /// Serve only the scripted model, and print its URL for DEEPSEEK_BASE_URL
    ScriptedModel,
    /// Print the script with which a shell completes these commands
    Completions { shell: clap_complete::Shell },
    /// The first process of a sandbox
    #[command(hide = true)]
    SandboxInit { spec: PathBuf },
    /// What that process starts dsh with
    #[command(hide = true)]
    SandboxExec { spec: PathBuf },
}

/// Runs `dsh-relay` with this process's arguments and environment.
pub fn run() -> ExitCode {
    let arguments = Arguments::parse();
    // An embedding program may have chosen one already, which is as good.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    block_on(dispatch(arguments)).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn block_on<T>(main: impl Future<Output = T>) -> T {
    actix::System::new().block_on(async {
        crate::runtime::keep_until_thread_ends();
        main.await
    })
}

async fn dispatch(arguments: Arguments) -> Result<ExitCode, Box<dyn Error>> {
    let file = arguments.config.as_deref();
    let config = || config::load(file);
    match arguments.command {
        Some(Command::Doctor | Command::Hook { .. }) if arguments.demo => {
            return Err("--demo is for serving; this command would use the real data folder".into());
        }
        None => app::run(file, arguments.demo).await?,
        Some(Command::Init) => init::run(file.unwrap_or(Path::new(config::DEFAULT_FILE)))?,
        Some(Command::Token(token)) => token::run(token)?,
        Some(Command::Usage(usage)) => usage::run(usage, file).await?,
        Some(Command::Send(send)) => return Ok(send::run(send, file).await?),
        Some(Command::Tasks(tasks)) => return Ok(tasks::run(tasks, file).await?),
        Some(Command::Prune(prune)) => return Ok(removal::prune(prune, file).await?),
        Some(Command::Erase(erase)) => return Ok(removal::erase(erase, file).await?),
        Some(Command::Doctor) => return Ok(doctor::run(&config()?).await),
        Some(Command::Backfill(backfill)) => return Ok(backfill::run(backfill, file).await?),
        Some(Command::Hook { url }) => println!("{}", hook(&url, &config()?.data_dir)?.display()),
        Some(Command::Completions { shell }) => completions::run(shell, &Arguments::command())?,
        Some(Command::SandboxInit { spec }) => return Ok(sandbox::init::run(&spec).await?),
        Some(Command::SandboxExec { spec }) => {
            return Err(format!("cannot start dsh: {}", sandbox::init::exec(&spec)).into());
        }
        Some(Command::ScriptedModel) => {
            println!("{}", demo::start_model()?);
            std::future::pending().await
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn base_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("must start with http:// or https://")?;
    if url.query().is_some() || !url.username().is_empty() {
        return Err("must hold no query or credentials; the plugin reads DSH_RELAY_WEBHOOK_TOKEN");
    }
    Ok(url)
}

fn hook(relay: &Url, data_dir: &Path) -> Result<PathBuf, startup::StartError> {
    startup::create_data_dir(data_dir)?;
    let base = relay.as_str().trim_end_matches('/').trim_end_matches("/webhooks/dsh");
    let settings = plugin::Settings {
        url: format!("{base}/webhooks/dsh"),
        token_env: "DSH_RELAY_WEBHOOK_TOKEN",
        events: true,
    };
    Ok(plugin::write(plugin::Place::at(&data_dir.join("plugin")), &settings)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The runtime catches one panic in a task's drop. A second aborts the process.
    #[test]
    fn a_task_that_is_left_with_database_connections_is_dropped_without_a_panic() {
        let (sender, dropped) = std::sync::mpsc::channel::<()>();
        block_on(async {
            let pool = sqlx::SqlitePool::connect("sqlite::memory:").await.unwrap();
            let connections = [pool.acquire().await.unwrap(), pool.acquire().await.unwrap()];
            actix::spawn(async move {
                let _held = (connections, sender);
                std::future::pending::<()>().await;
            });
        });
        assert_eq!(dropped.try_recv(), Err(std::sync::mpsc::TryRecvError::Disconnected));
    }
}
