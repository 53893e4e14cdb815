//! What the callers, the models, the ledger and the mirror say after the storm.

use super::callers::{Caller, Sent};
use super::stage::{Stage, list_set_aside};
use super::storm::Record;
use crate::faults::storm::Outage;
use crate::support::*;

/// Calls, and the three kinds of tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts(pub [i64; 4]);

impl Counts {
    pub fn of<'a>(rows: impl IntoIterator<Item = &'a Value> + Clone) -> Self {
        let sum = |key| rows.clone().into_iter().map(|row| row[key].as_i64().unwrap()).sum();
        Self(["calls", "inputTokens", "cacheReadTokens", "outputTokens"].map(sum))
    }

    pub fn minus(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] - other.0[at]))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Usage {
    /// By the sandboxes' model, and by the default agent's.
    pub served: [Counts; 2],
    pub rows: Vec<Value>,
}

impl Usage {
    /// `None` while a node gives no answer.
    pub async fn read(stage: &Stage) -> Option<Self> {
        let report = stage.nodes[0].caller("admin").fetch("/admin/usage").await;
        let report: Value = report.json().await.unwrap();
        let served = [stage.models[0].served().await, stage.models[1].served().await];
        let is_whole = report["rows"].is_array() && items(&report["missingNodes"]).is_empty();
        let served = served.map(|counts| Counts::of(&[counts]));
        is_whole.then(|| Self { served, rows: items(&report["rows"]).to_vec() })
    }

    pub fn counted(&self, agent: &str) -> Counts {
        Counts::of(self.rows.iter().filter(|row| row["agent"] == agent))
    }
}

#[derive(Clone)]
pub struct Evidence {
    pub outages: Vec<Outage>,
    pub served: Vec<(i64, Counts)>,
    pub sent: Vec<Sent>,
    /// By caller.
    pub heard: Vec<(&'static str, String)>,
    pub usage_after_storm: Usage,
    pub usage: Usage,
    /// The mirror's: the type, the model, the content and the tokens of each message.
    pub rows: Vec<Vec<Option<String>>>,
    pub set_aside: String,
}

impl Evidence {
    pub async fn gather(
        stage: &Stage,
        callers: &[Caller],
        record: &Record,
        after_storm: &Usage,
    ) -> Self {
        let usage = stage.settled_usage().await;
        let mut mirror = Database::connect(&stage.postgres.url()).await;
        let mut set_aside = list_set_aside(&stage.admins()).await;
        callers.iter().for_each(|caller| set_aside += &caller.set_aside.borrow());
        Self {
            set_aside,
            outages: record.outages.clone(),
            served: record.served.clone(),
            sent: callers.iter().flat_map(|caller| caller.sent.borrow().clone()).collect(),
            heard: callers.iter().map(|it| (it.name, it.heard.borrow().clone())).collect(),
            usage_after_storm: after_storm.clone(),
            usage,
            rows: mirror.run("SELECT type, model, content, tokens::text FROM ai_messages").await,
        }
    }

    pub fn summary(&self) -> String {
        let count = |holds: fn(&Sent) -> bool| self.sent.iter().filter(|it| holds(it)).count();
        let (completed, refused) = (count(Sent::has_completed), count(Sent::was_refused));
        let (other, served) = (self.sent.len() - completed - refused, self.usage.served[0].0[0]);
        format!(
            "{completed} tasks completed, {other} stopped, {refused} refused, \
             {} of {served} proxied calls counted",
            self.usage.counted("boxed").0[0]
        )
    }
}
