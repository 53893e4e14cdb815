//! The command line.

mod logging;
mod remote;
mod send;
mod serve;
mod startup;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::{config, demo};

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
    /// Send a message to a running relay and stream the answer
    Send(send::Arguments),
    /// Serve only the scripted model, and print its URL for DEEPSEEK_BASE_URL
    ScriptedModel,
}

/// Runs `dsh-relay` with this process's arguments and environment.
pub fn run() -> ExitCode {
    let arguments = Arguments::parse();
    // An embedding program may have chosen one already, which is as good.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    actix::System::new().block_on(dispatch(arguments)).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

async fn dispatch(arguments: Arguments) -> Result<ExitCode, Box<dyn Error>> {
    let config = || config::load(arguments.config.as_deref());
    match arguments.command {
        None => serve::run(config()?, arguments.demo).await?,
        Some(Command::Send(send)) => return Ok(send::run(send, config).await?),
        Some(Command::ScriptedModel) => {
            println!("{}", demo::start_model()?);
            std::future::pending().await
        }
    }
    Ok(ExitCode::SUCCESS)
}
