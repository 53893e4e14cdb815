//! Logs go to stderr, so that stdout carries only what a script would read.

use std::io::{IsTerminal, stderr};

use tracing::{Level, Metadata};
use tracing_subscriber::filter::{EnvFilter, ParseError, filter_fn};
use tracing_subscriber::prelude::*;

use crate::config::{Log, LogFormat};

pub fn init(settings: &Log) -> Result<(), ParseError> {
    let wanted = std::env::var("RUST_LOG").unwrap_or_else(|_| settings.level.clone());
    // MCP's SDK logs three lines for each request, and warns of each mistake that a client makes.
    let filter = EnvFilter::builder().parse(format!("actix_server=warn,rmcp=error,{wanted}"))?;
    let output = tracing_subscriber::fmt::layer().with_writer(stderr);
    let output = match settings.format {
        LogFormat::Text => output.with_ansi(stderr().is_terminal()).with_target(false).boxed(),
        LogFormat::Json => output.json().boxed(),
    };
    let _ = tracing_subscriber::registry()
        .with(filter)
        .with(filter_fn(is_safe))
        .with(output)
        .try_init();
    Ok(())
}

/// Below info, libraries log whole handshakes and URLs, cookies and tokens included.
fn is_safe(metadata: &Metadata) -> bool {
    *metadata.level() <= Level::INFO || metadata.target().starts_with("dsh")
}
