//! `dsh-relay backfill`

use std::path::Path;
use std::process::ExitCode;

use eventsource_stream::Eventsource;
use futures_util::StreamExt;
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::Method;

use super::remote::{Location, Remote, RemoteError};
use crate::services::admin::BackfillProgress;

/// Without a terminal there is no bar, so a line is printed for this many sessions.
const SESSIONS_PER_LINE: usize = 100;

#[derive(clap::Args)]
pub struct Arguments {
    /// Export the sessions as traces too. Leave it off if dsh-langfuse has sent them already
    #[arg(long)]
    traces: bool,
    #[command(flatten)]
    relay: Location,
}

pub async fn run(
    arguments: Arguments,
    config_file: Option<&Path>,
) -> Result<ExitCode, RemoteError> {
    let remote = Remote::new(arguments.relay, config_file)?;
    let request =
        remote.request(Method::POST, "/admin/backfill").query(&[("traces", arguments.traces)]);
    let mut lines = remote.send(request).await?.bytes_stream().eventsource();
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} sessions");
    let bar =
        ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let (mut last, mut new_events, mut failures) = (BackfillProgress::default(), 0, 0);
    while let Some(line) = lines.next().await {
        let progress = line.ok().and_then(|line| serde_json::from_str(&line.data).ok());
        last = progress.ok_or_else(|| {
            RemoteError::Refused("the connection broke; run backfill again".into())
        })?;
        new_events += last.new_events;
        if let Some(error) = &last.error {
            failures += 1;
            bar.suspend(|| eprintln!("{:?}: {error}", last.session_id));
        }
        bar.set_length(last.total as u64);
        bar.set_position(last.done as u64);
        if bar.is_hidden()
            && (last.done.is_multiple_of(SESSIONS_PER_LINE) || last.done == last.total)
        {
            eprintln!("{}/{} sessions", last.done, last.total);
        }
    }
    bar.finish_and_clear();
    println!("{} sessions, {new_events} new events, {failures} failed", last.done);
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
