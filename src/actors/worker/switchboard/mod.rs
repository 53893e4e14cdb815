//! Gives each browser its share of a dsh's `$events`, and keeps the directory up to date with them.
//!
//! A request waits in dsh, since the link leaves it unanswered, and is offered to every stream that opens
//! meanwhile.

mod actor;
mod lookup;
mod notices;
#[cfg(test)]
mod tests;

use actix::prelude::*;

use super::link::{Link, PendingRequest};
use super::watcher::ActiveSessions;
use crate::actors::group::ActorGroup;
use crate::actors::mailbox::ask;
use crate::domain::caller::Audience;
use crate::dsh::DshError;
use actor::{Command, SwitchboardActor};
pub use lookup::Lookup;
pub use notices::Notices;

/// The handle on the switchboard.
#[derive(Clone)]
pub struct Switchboard {
    actor: Addr<SwitchboardActor>,
    link: Link,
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

impl Switchboard {
    pub fn start(group: &ActorGroup, link: Link, lookup: Lookup, active: ActiveSessions) -> Self {
        let actor = SwitchboardActor::new(link.clone(), lookup, active);
        Self { actor: group.start("switchboard", |_| actor), link }
    }

    /// The requests that browsers may answer, oldest first.
    pub async fn offered(&self) -> Result<Vec<OfferedRequest>, DshError> {
        ask(&self.actor, Command::Offered)
            .await
            .ok()
            .flatten()
            .ok_or_else(|| self.link.down_cause())
    }

    /// A browser has answered the request. As dsh does, this tells every stream but the one that answered.
    pub fn answered(&self, request_id: &str, client_id: &str) {
        self.actor.do_send(Command::Answered {
            request_id: request_id.to_owned(),
            client_id: client_id.to_owned(),
        });
    }
}
