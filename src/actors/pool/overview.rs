//! A worker as an admin sees it. Its JSON is what `/admin/workers` answers.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::slot::Slot;
use crate::domain::pool::Phase;
use crate::ids::{AgentId, CallerId, HomeId};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkerOverview {
    pub id: Uuid,
    /// Empty without a cluster.
    pub node: String,
    pub agent: AgentId,
    /// `None` for one that all callers share.
    pub caller: Option<CallerId>,
    sandboxed: bool,
    state: String,
    /// These two are `None` until it has reported.
    memory_bytes: Option<u64>,
    sessions: Option<usize>,
    age_seconds: u64,
}

impl WorkerOverview {
    pub(super) fn new(home: &HomeId, slot: &Slot) -> Self {
        let status = slot.report.as_ref().map(|report| &report.status);
        Self {
            id: slot.uuid,
            node: String::new(),
            agent: home.agent.clone(),
            caller: home.caller.clone(),
            sandboxed: home.caller.is_some(),
            state: match slot.phase {
                Phase::Serving => slot.load().label().to_owned(),
                phase => phase.label(),
            },
            memory_bytes: status.map(|status| status.memory_bytes),
            sessions: status.map(|status| status.sessions.len()),
            age_seconds: slot.age().as_secs(),
        }
    }
}
