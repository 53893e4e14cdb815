//! What the journal and its sinks take for granted of ids, numbers and times, whoever has sent them.

use super::frames::{Header, Summary};

const MAX_ID_BYTES: usize = 1024;
/// Far more than any system allows.
const MAX_PATH_BYTES: usize = 32 << 10;
/// The largest integer that JavaScript can count to.
const MAX_SEQ: u64 = (1 << 53) - 1;
/// From 1970 to the end of 9999, as far as any of the databases goes.
const TIMES: std::ops::Range<i64> = 0..253_402_000_000_000;

const ID_RULE: &str = "must be 1 to 1024 bytes";
const TIME_RULE: &str = "must be in epoch milliseconds";

#[derive(Debug, thiserror::Error)]
#[error("{field} {rule}")]
pub struct OutOfBounds {
    pub field: &'static str,
    pub rule: &'static str,
}

fn check(rules: &[(bool, &'static str, &'static str)]) -> Result<(), OutOfBounds> {
    rules
        .iter()
        .find(|it| !it.0)
        .map_or(Ok(()), |&(_, field, rule)| Err(OutOfBounds { field, rule }))
}

pub fn check_event(kind: &str, seq: u64, time: i64) -> Result<(), OutOfBounds> {
    check(&[
        ((1..=MAX_ID_BYTES).contains(&kind.len()), "type", ID_RULE),
        (seq <= MAX_SEQ, "seq", "is too large"),
        (TIMES.contains(&time), "time", TIME_RULE),
        (!kind.starts_with("relay/"), "type", "must not start with relay/"),
    ])
}

/// A header is read again with each of its session's events.
pub fn check_header(header: &Header) -> Result<(), OutOfBounds> {
    let Header { id, created_at, cwd, parent_session, origin, .. } = header;
    check(&[(TIMES.contains(created_at), "createdAt", TIME_RULE)])?;
    check_texts(id, [cwd.as_deref(), parent_session.as_deref(), origin.as_deref()])
}

/// A header may be made from it.
pub fn check_summary(summary: &Summary) -> Result<(), OutOfBounds> {
    let Summary { session_id, cwd, parent_session_id, origin, .. } = summary;
    check_texts(session_id, [cwd.as_deref(), parent_session_id.as_deref(), origin.as_deref()])
}

fn check_texts(id: &str, others: [Option<&str>; 3]) -> Result<(), OutOfBounds> {
    let [cwd, parent, origin] = others.map(|text| text.unwrap_or_default().len() <= MAX_PATH_BYTES);
    let rule = "must be at most 32 KiB";
    let is_id = (1..=MAX_ID_BYTES).contains(&id.len());
    check(&[
        (is_id, "id", ID_RULE),
        (cwd, "cwd", rule),
        (parent, "parentSession", rule),
        (origin, "origin", rule),
    ])
}
