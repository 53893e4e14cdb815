//! Gives each browser its share of a dsh's `$events`, and keeps the directory up to date with them.
//!
//! A request waits in dsh, since the link leaves it unanswered, and is offered to every stream that opens
//! meanwhile. A stream that falls [`NOTICE_CAPACITY`] items behind is ended.

mod actor;
mod lookup;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use actix::prelude::*;
use futures_util::Stream;
use tokio::sync::{broadcast, watch};

use super::link::{Link, PendingRequest};
use super::watcher::ActiveSessions;
use crate::actors::directory::Directory;
use crate::actors::group::ActorGroup;
use crate::actors::mailbox::ask;
use crate::domain::agent::AgentProfile;
use crate::domain::caller::{Audience, Caller};
use crate::dsh::DshError;
use crate::dsh::request::SessionNotice;
use crate::ids::SessionId;
use actor::{Command, SwitchboardActor};

const NOTICE_CAPACITY: usize = 16_384;

/// The handle on the switchboard.
#[derive(Clone)]
pub struct Switchboard {
    actor: Addr<SwitchboardActor>,
    link: Link,
    requests_changed: watch::Receiver<()>,
}

/// A pending request, and who may see and answer it.
#[derive(Clone, Debug)]
pub struct OfferedRequest {
    pub pending: PendingRequest,
    pub audience: Audience,
}

/// Why a browser's stream has ended.
#[derive(Debug, thiserror::Error)]
pub enum StreamCut {
    #[error(transparent)]
    LinkDown(#[from] DshError),
    #[error("the stream has been cut, so open it again")]
    FellBehind,
}

/// What goes to every open stream, each of which picks its share.
enum Notice {
    Item { json: Arc<str>, audience: Audience, except: Except },
    LinkDown,
}

/// Those in an item's audience who are not to get it.
enum Except {
    Nobody,
    /// The stream with this `clientId`.
    Stream(String),
    /// These have it already.
    Audience(Audience),
}

impl Switchboard {
    pub fn start(
        group: &ActorGroup,
        agent: Arc<AgentProfile>,
        link: Link,
        directory: Directory,
        active: ActiveSessions,
    ) -> Self {
        let (notices, (changed, requests_changed)) =
            (broadcast::Sender::new(NOTICE_CAPACITY), watch::channel(()));
        let actor = SwitchboardActor::new(agent, link.clone(), directory, active, notices, changed);
        Self { actor: group.start("switchboard", |_| actor), link, requests_changed }
    }

    /// The items of one `$events` stream, after `ready`.
    pub async fn subscribe(
        &self,
        caller: Caller,
        client_id: String,
    ) -> Result<impl Stream<Item = Result<String, StreamCut>> + use<>, DshError> {
        let subscribed = ask(&self.actor, Command::Subscribe).await.ok().flatten();
        let (offered, mut notices) = subscribed.ok_or_else(|| self.link.down_cause())?;
        let link = self.link.clone();
        Ok(async_stream::try_stream! {
            for request in offered.into_iter().filter(|request| request.audience.includes(&caller)) {
                yield request.pending.json.to_string();
            }
            loop {
                match &*notices.recv().await.map_err(|_| StreamCut::FellBehind)? {
                    Notice::Item { json, audience, except } => {
                        if audience.includes(&caller) && !except.includes(&caller, &client_id) {
                            yield json.to_string();
                        }
                    }
                    Notice::LinkDown => Err(link.down_cause())?,
                }
            }
        })
    }

    /// The requests that browsers may answer, oldest first.
    pub async fn offered(&self) -> Result<Vec<OfferedRequest>, DshError> {
        ask(&self.actor, Command::Offered)
            .await
            .ok()
            .flatten()
            .ok_or_else(|| self.link.down_cause())
    }

    /// Signals when [`Self::offered`] has changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.requests_changed.clone()
    }

    /// A browser has answered the request. As dsh does, this tells every stream but the one that answered.
    pub fn answered(&self, request_id: &str, client_id: &str) {
        self.actor.do_send(Command::Answered {
            request_id: request_id.to_owned(),
            client_id: client_id.to_owned(),
        });
    }

    /// Tells those who could see a session that it is gone.
    pub fn announce_removal(&self, session_id: &SessionId, audience: Audience) {
        self.actor
            .do_send(Command::Announce(SessionNotice::removal_item(session_id).into(), audience));
    }
}

impl Except {
    fn includes(&self, caller: &Caller, client_id: &str) -> bool {
        match self {
            Self::Nobody => false,
            Self::Stream(id) => id == client_id,
            Self::Audience(audience) => audience.includes(caller),
        }
    }
}
