//! Looks up in `relay.db` what the switchboard needs to know about each event of the link. It calls nothing
//! in dsh and waits for no write, so one event waits for the one before it only briefly.

use std::sync::Arc;

use tracing::warn;

use super::{Notices, OfferedRequest};
use crate::actors::audit::Audit;
use crate::actors::directory::Directory;
use crate::actors::worker::link::{LinkEvent, PendingRequest};
use crate::domain::agent::AgentProfile;
use crate::domain::caller::Audience;
use crate::domain::rules::DecidedBy;
use crate::dsh::request::{SessionNotice, Verdict};
use crate::ids::SessionId;
use crate::stores::StoreError;

/// A [`LinkEvent`] with what has been looked up for it.
pub enum Input {
    Up,
    Down,
    /// The audience is absent if no stream is to get it.
    Session(SessionNotice, Arc<str>, Option<Audience>),
    /// With the answer that the relay gives by itself, if it does.
    Asked(Box<OfferedRequest>, Option<(Verdict, DecidedBy)>),
    Settled(String),
}

#[derive(Clone)]
pub struct Lookup {
    pub agent: Arc<AgentProfile>,
    pub directory: Directory,
    pub notices: Notices,
    /// The relay unloads sessions from this dsh.
    pub unloads: bool,
    pub audit: Audit,
}

impl Lookup {
    pub async fn event(self, event: LinkEvent) -> Input {
        match event {
            LinkEvent::Up => Input::Up,
            LinkEvent::Down => Input::Down,
            LinkEvent::Settled(request_id) => Input::Settled(request_id),
            LinkEvent::Session(notice, json) => {
                if let SessionNotice::Added(session) = &notice {
                    self.directory.learn_parents([&**session]);
                }
                let audience = match self.notices.has_streams() && !self.is_unload(&notice).await {
                    false => None,
                    true => Some(self.audience(notice.session_id()).await),
                };
                Input::Session(notice, json, audience)
            }
            LinkEvent::Asked(pending) => self.request(*pending).await,
        }
    }

    /// Rules and `agent.approvals` apply here to the sessions and turns of browsers. Tasks see to their own.
    pub async fn request(&self, pending: PendingRequest) -> Input {
        let verdict = self.agent.automatic_verdict(&pending.request, false);
        let applies =
            verdict.is_some() && self.is_browsers(&pending.session_id).await.unwrap_or(false);
        let audience = self.audience(&pending.session_id).await;
        Input::Asked(Box::new(OfferedRequest { pending, audience }), verdict.filter(|_| applies))
    }

    /// dsh announces an unloaded session as removed, and a browser would drop it from its list.
    async fn is_unload(&self, notice: &SessionNotice) -> bool {
        let SessionNotice::Removed(id) = notice else { return false };
        self.unloads && self.directory.root_of(id).await.is_ok_and(|root| root == *id)
    }

    async fn is_browsers(&self, session_id: &SessionId) -> Result<bool, StoreError> {
        let root = self.directory.root_of(session_id).await?;
        Ok(self.directory.activity(&root).await?.has_browser_turn
            || self.directory.is_gateways(&root).await?)
    }

    /// If the owner cannot be read, it is the admins.
    async fn audience(&self, session_id: &SessionId) -> Audience {
        self.directory
            .audience(session_id)
            .await
            .inspect_err(|error| warn!("{error}"))
            .unwrap_or_default()
    }
}
