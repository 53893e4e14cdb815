//! Finds out whether a context is idle: by the relay's records, and by what its dsh says.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::place::{Family, Place};
use super::{RemovalError, Remover};
use crate::actors::pool::{LeaseRequest, Purpose};
use crate::ids::{CallerId, SessionId};
use crate::stores::Query;
use crate::time::Timestamp;

impl Remover {
    pub(super) async fn is_idle(
        &self,
        Family { context, sessions }: &Family,
        since: Timestamp,
    ) -> Result<bool, RemovalError> {
        let (namespace, context_id) = (context.namespace(), Some(context.id.clone()));
        let recent =
            Query { namespace, context_id, changed_since: Some(since), ..Query::default() };
        let (settings, running) = (self.settings.borrow().clone(), self.directory.running().await?);
        Ok(!sessions.iter().any(|id| running.contains(id) || self.journal.lacks_events_of(id))
            && self.tasks.list(&recent).await?.total == 0
            && self.tasks.unfinished(&context.session_id).await?.is_empty()
            && self.journal_store.is_settled(sessions, since, &settings).await?)
    }

    /// False for a home whose last worker did not stop cleanly, and so may have left schedules and unread
    /// events. That gets a worker now.
    pub(super) async fn is_up_to_date(&self, place: &Place) -> Result<bool, RemovalError> {
        let Some(home) =
            place.home.as_ref().filter(|it| self.config.dsh.enabled && it.needs_check())
        else {
            return Ok(true);
        };
        home.lease(LeaseRequest::new(Purpose::Call, &CallerId::Anonymous, &SessionId::default()))
            .await?;
        Ok(false)
    }

    /// An attached dsh cannot be made to let go of a session, and people use it without the relay.
    pub(super) async fn idle_in_attached_dsh(
        &self,
        place: &Place,
        mut families: Vec<Family>,
        since: Timestamp,
    ) -> Result<Vec<Family>, RemovalError> {
        let Some(home) =
            place.home.as_ref().filter(|it| self.config.dsh.enabled && !it.is_launched())
        else {
            return Ok(families);
        };
        let worker = home
            .lease(LeaseRequest::new(Purpose::Call, &CallerId::Anonymous, &SessionId::default()))
            .await?;
        let client = &worker.link.connection()?.client;
        let (listed, scheduled) = (client.sessions().await?, client.scheduled().await?);
        let (mut busy, mut workers) =
            (HashSet::<_>::from_iter(scheduled), HashMap::<_, HashSet<_>>::new());
        let asked: HashSet<_> = families.iter().map(|it| &it.context.session_id).collect();
        for session in &listed {
            let (summary, root) = (&session.summary, &session.root);
            for folder in summary.cwd.iter().flat_map(|cwd| Path::new(cwd).ancestors()) {
                workers.entry(folder).or_default().insert(root);
            }
            // Jobs end with their agent.
            if asked.contains(root)
                && (summary.running
                    || summary.updated_at >= since.0
                    || (summary.agent_available
                        && self.journal_store.has_open_job(&summary.session_id).await?))
            {
                busy.insert(root.clone());
            }
        }
        families.retain(|Family { context, sessions }| {
            let own = place.workspace_of(context);
            let mut others = own.iter().filter_map(|it| workers.get(it.as_path())).flatten();
            !sessions.iter().any(|id| busy.contains(id))
                && others.all(|root| **root == context.session_id)
        });
        Ok(families)
    }
}
