//! dsh's list of sessions, with each subagent traced to its root.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracing::debug;

use super::frames::Summary;
use crate::ids::SessionId;

/// Of subagents. It is far more than dsh allows, and keeps a loop of parents from hanging the relay.
pub const MAX_DEPTH: u32 = 64;

/// The value of `session/list`, with each session as dsh described it.
#[derive(Default, Serialize, Deserialize)]
pub struct SessionList {
    pub items: Vec<Box<RawValue>>,
}

#[derive(Clone, Debug)]
pub struct Listed {
    pub summary: Summary,
    /// As dsh described it.
    pub json: Box<RawValue>,
    /// The session itself, unless it is a subagent.
    pub root: SessionId,
}

impl SessionList {
    /// Leaves out what cannot be read.
    pub fn read(self) -> Vec<Listed> {
        let read = |json: Box<RawValue>| {
            let summary = serde_json::from_str::<Summary>(json.get());
            Some((
                summary.inspect_err(|error| debug!(%error, "skipping a listed session")).ok()?,
                json,
            ))
        };
        let sessions: Vec<_> = self.items.into_iter().filter_map(read).collect();
        let parents: HashMap<_, _> = sessions
            .iter()
            .filter_map(|(it, _)| Some((it.session_id.clone(), it.delegating_session()?.clone())))
            .collect();
        let trace = |(summary, json): (Summary, _)| {
            let lineage = std::iter::successors(Some(&summary.session_id), |id| parents.get(*id));
            let root = lineage.take(MAX_DEPTH as usize + 1).last().cloned().unwrap_or_default();
            Listed { summary, json, root }
        };
        sessions.into_iter().map(trace).collect()
    }
}

/// A session and its subagents at every depth.
#[derive(Clone, Debug)]
pub struct Family {
    pub root: SessionId,
    /// The root first.
    pub members: Vec<Listed>,
}

/// The most recently used first.
pub fn families(sessions: Vec<Listed>) -> Vec<Family> {
    let mut by_root: HashMap<_, Vec<_>> = HashMap::new();
    for session in sessions {
        by_root.entry(session.root.clone()).or_default().push(session);
    }
    let mut families: Vec<_> =
        by_root.into_iter().map(|(root, members)| Family { root, members }).collect();
    for Family { members, .. } in &mut families {
        members.sort_by_key(|it| (it.summary.is_subagent(), it.summary.updated_at));
    }
    families.sort_by_key(|it| Reverse(it.members.iter().map(|it| it.summary.updated_at).max()));
    families
}
