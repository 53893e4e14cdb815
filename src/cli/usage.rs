//! `dsh-relay usage`

use std::io::{self, Write};
use std::path::Path;

use comfy_table::{CellAlignment, Table, presets};
use jiff::civil::Date;
use reqwest::Method;

use super::remote::{Location, Remote, RemoteError, agent_id};
use crate::config::Role;
use crate::domain::budget::Standing;
use crate::domain::usage::{Amount, Filter, Row};
use crate::ids::{AgentId, CallerId};
use crate::services::reports::{ALL_USAGE_PATH, USAGE_PATH, UsageReport};

const COLUMNS: [&str; 13] = [
    "day",
    "caller",
    "agent",
    "model",
    "calls",
    "inputTokens",
    "cacheReadTokens",
    "cacheWriteTokens",
    "outputTokens",
    "totalTokens",
    "usd",
    "estimatedTokens",
    "estimatedUsd",
];

#[derive(clap::Args)]
pub struct Arguments {
    /// The first UTC day, such as 2027-03-01 [default: the first that there is]
    #[arg(long, value_name = "DAY")]
    from: Option<Date>,
    /// The last UTC day
    #[arg(long, value_name = "DAY")]
    to: Option<Date>,
    /// Only this caller's
    #[arg(long, value_name = "NAME")]
    caller: Option<String>,
    /// Only this agent's
    #[arg(long, value_name = "ID", value_parser = agent_id)]
    agent: Option<AgentId>,
    /// Print the relay's JSON
    #[arg(long)]
    json: bool,
    /// Print CSV that is safe to open in a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    relay: Location,
}

#[derive(Debug, thiserror::Error)]
pub enum UsageError {
    #[error(transparent)]
    Remote(#[from] RemoteError),
    #[error("the rows of these nodes are missing, since they gave no answer: {}", .0.join(", "))]
    Incomplete(Vec<String>),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub async fn run(arguments: Arguments, config_file: Option<&Path>) -> Result<(), UsageError> {
    let Arguments { from, to, caller, agent, json, csv, relay } = arguments;
    let filter = Filter { from, to, caller: caller.as_deref().map(CallerId::from_stored), agent };
    let report = fetch(&Remote::new(relay, config_file)?, &filter).await?;
    let mut out = io::stdout().lock();
    let written = match (json, csv) {
        (true, _) => writeln!(out, "{:#}", serde_json::json!(report)),
        (_, true) => write_csv(&report.rows, out),
        _ => write_table(&report, out),
    };
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ if report.missing_nodes.is_empty() => Ok(()),
        _ => Err(UsageError::Incomplete(report.missing_nodes)),
    }
}

/// The caller's own comes first, since asking for all without the role would be audited as a refusal.
async fn fetch(remote: &Remote, filter: &Filter) -> Result<UsageReport, RemoteError> {
    let get = async |path, filter: &Filter| {
        let response = remote.send(remote.request(Method::GET, path).query(filter)).await?;
        response.json::<UsageReport>().await.map_err(|error| remote.unreachable(&error))
    };
    let own = get(USAGE_PATH, &Filter { caller: None, ..filter.clone() }).await?;
    match &own.you {
        Some(you)
            if you.role != Role::Admin
                && filter.caller.as_ref().is_none_or(|it| *it == you.name) =>
        {
            Ok(own)
        }
        _ => get(ALL_USAGE_PATH, filter).await,
    }
}

fn write_csv(rows: &[Row], out: impl Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(COLUMNS)?;
    for Row { key, amount } in rows {
        let names = [key.caller.as_stored(), key.agent.as_str(), &key.model].map(as_text_cell);
        let usd = amount.usd.map(|usd| usd.to_string()).unwrap_or_default();
        let rest = [usd, amount.estimated_tokens.to_string(), amount.estimated_usd.to_string()];
        writer.write_record(
            [key.day.to_string()]
                .into_iter()
                .chain(names)
                .chain(amount.counts().map(|it| it.to_string()))
                .chain(rest),
        )?;
    }
    writer.flush()
}

/// A spreadsheet would run a cell that begins like a formula. One that splits at `;` or a tab sees more cells.
fn as_text_cell(text: &str) -> String {
    let is_formula = |cell: &str| {
        cell.trim_start_matches(|c: char| c.is_whitespace() || c == '"')
            .starts_with(['=', '+', '-', '@'])
    };
    let cells = text.split_inclusive([';', '\t', '\r', '\n']);
    cells.map(|cell| if is_formula(cell) { format!("'{cell}") } else { cell.to_owned() }).collect()
}

fn write_table(report: &UsageReport, mut out: impl Write) -> io::Result<()> {
    let figures = |it: Amount| {
        let counts = [
            it.calls,
            it.input_tokens,
            it.cache_read_tokens + it.cache_write_tokens,
            it.output_tokens,
            it.total_tokens,
        ];
        counts
            .map(|count| count.to_string())
            .into_iter()
            .chain([it.usd.map_or("-".to_owned(), |usd| format!("{usd:.4}"))])
    };
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header([
        "DAY", "CALLER", "AGENT", "MODEL", "CALLS", "INPUT", "CACHED", "OUTPUT", "TOTAL", "USD",
    ]);
    for Row { key, amount } in &report.rows {
        // Others choose these names, and a terminal would obey their control characters.
        let names = [key.caller.name().unwrap_or("-"), key.agent.as_str(), &key.model]
            .map(|it| it.replace(char::is_control, "\u{fffd}"));
        table.add_row([key.day.to_string()].into_iter().chain(names).chain(figures(*amount)));
    }
    let total = report.rows.iter().map(|row| row.amount).fold(Amount::default(), Amount::plus);
    table.add_row(["total", "", "", ""].map(str::to_owned).into_iter().chain(figures(total)));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2)).set_cell_alignment(if index < 4 {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    writeln!(out, "{}", table.trim_fmt())?;
    if total.estimated_tokens > 0 {
        writeln!(
            out,
            "Budgets also count about {} tokens of replies that ended without a usage.",
            total.estimated_tokens
        )?;
    }
    for Standing { budget, limit, spent, resets_at } in
        report.you.iter().flat_map(|you| &you.budgets)
    {
        match resets_at {
            Some(time) => writeln!(out, "{budget}: {spent} of {limit} spent, until {time}")?,
            None => writeln!(out, "{budget}: {limit}")?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_begins_like_a_formula() {
        let cells = ["=1+1", " @a", "-2", "a;=b", "\t+c", "ann-b@x, \"y\""].map(as_text_cell);
        assert_eq!(cells, ["'=1+1", "' @a", "'-2", "a;'=b", "\t'+c", "ann-b@x, \"y\""]);
    }
}
