//! Reads the usage ledger and the audit log. In a cluster each node has its own part, and all are asked.

use std::cmp::Reverse;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::access::Requester;
use super::peers::Peers;
use crate::actors::audit::Audit;
use crate::actors::cluster::Cluster;
use crate::actors::ledger::{EventCounter, Ledger};
use crate::config::Role;
use crate::domain::audit::{self, Entry};
use crate::domain::budget::Standing;
use crate::domain::usage::{self, Row, Totals};
use crate::ids::CallerId;
use crate::stores::StoreError;

pub const USAGE_PATH: &str = "/usage";
pub const ALL_USAGE_PATH: &str = "/admin/usage";
pub const AUDIT_PATH: &str = "/admin/audit";
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Reports {
    pub ledger: Ledger,
    pub events: EventCounter,
    pub audit: Audit,
    pub cluster: Option<Cluster>,
    pub peers: Peers,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UsageReport {
    pub rows: Vec<Row>,
    /// For a caller who asks for their own usage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub you: Option<Asker>,
    /// Their part is lacking.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_nodes: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Asker {
    pub name: CallerId,
    pub role: Role,
    pub budgets: Vec<Standing>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AuditPage {
    entries: Vec<Entry>,
    /// Empty on the last page.
    next_page_token: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    missing_nodes: Vec<String>,
}

impl Reports {
    pub async fn own_usage(
        &self,
        requester: &Requester,
        filter: usage::Filter,
    ) -> Result<UsageReport, StoreError> {
        let caller = &requester.caller.id;
        let report = self
            .usage(requester, USAGE_PATH, &usage::Filter { caller: Some(caller.clone()), ..filter })
            .await?;
        let (role, budgets) = (requester.caller.role, self.ledger.standings(caller).await?);
        Ok(UsageReport { you: Some(Asker { name: caller.clone(), role, budgets }), ..report })
    }

    pub async fn all_usage(
        &self,
        requester: &Requester,
        filter: &usage::Filter,
    ) -> Result<UsageReport, StoreError> {
        self.usage(requester, ALL_USAGE_PATH, filter).await
    }

    async fn usage(
        &self,
        requester: &Requester,
        path: &str,
        filter: &usage::Filter,
    ) -> Result<UsageReport, StoreError> {
        let (others, missing_nodes) =
            self.peers.gather(self.cluster.as_ref(), requester, path, filter).await;
        let mut totals = Totals::default();
        let others = others.into_iter().flat_map(|report: UsageReport| report.rows);
        // While `relay.db` takes no writes, the report lacks the latest calls.
        drop(tokio::join!(timeout(PATIENCE, self.events.catch_up()), self.ledger.flush(PATIENCE)));
        self.ledger
            .stored_rows(filter)
            .await?
            .into_iter()
            .chain(others)
            .for_each(|row| totals.add(row));
        Ok(UsageReport { rows: totals.rows().collect(), you: None, missing_nodes })
    }

    pub async fn audit(
        &self,
        requester: &Requester,
        filter: &audit::Filter,
    ) -> Result<AuditPage, StoreError> {
        let (others, missing_nodes): (Vec<AuditPage>, _) =
            self.peers.gather(self.cluster.as_ref(), requester, AUDIT_PATH, filter).await;
        // One more shows whether there is a next page.
        let mut entries = self.audit.list(filter, filter.page_size() + 1).await?;
        let others_have_more = others.iter().any(|page| !page.next_page_token.is_empty());
        entries.extend(others.into_iter().flat_map(|page| page.entries));
        entries.sort_by_cached_key(|entry| Reverse(entry.id.clone()));
        let has_more = others_have_more || entries.len() > filter.page_size() as usize;
        entries.truncate(filter.page_size() as usize);
        let next_page_token =
            entries.last().filter(|_| has_more).map(|last| last.id.clone()).unwrap_or_default();
        Ok(AuditPage { entries, next_page_token, missing_nodes })
    }
}
