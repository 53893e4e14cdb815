//! What the workers of one agent tell browsers. A stream outlasts the workers that come and go as planned.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::stream::LocalBoxStream;
use tokio::sync::{broadcast, watch};

use super::{OfferedRequest, StreamCut};
use crate::config::Role;
use crate::domain::caller::{Audience, Caller};
use crate::dsh::DshError;
use crate::dsh::request::SessionNotice;
use crate::ids::{CallerId, SessionId};

/// A stream that falls this many items behind is ended.
const CAPACITY: usize = 16_384;

#[derive(Clone)]
pub struct Notices {
    items: broadcast::Sender<Arc<Notice>>,
    changed: watch::Sender<()>,
    /// On the handle of one caller's workers.
    owner: Option<CallerId>,
}

/// What goes to every open stream, each of which picks its share.
pub(super) enum Notice {
    Item {
        json: Arc<str>,
        audience: Audience,
        except: Except,
    },
    /// Only for that owner and the admins, if it has one.
    LinkDown(DshError, Option<CallerId>),
}

/// Those in an item's audience who are not to get it.
pub(super) enum Except {
    Nobody,
    /// The stream with this `clientId`.
    Stream(String),
    /// These have it already.
    Audience(Audience),
}

impl Default for Notices {
    fn default() -> Self {
        Self {
            items: broadcast::Sender::new(CAPACITY),
            changed: watch::Sender::new(()),
            owner: None,
        }
    }
}

impl Notices {
    /// A handle for one caller's workers, whose failures cut no other client's stream.
    pub fn of(&self, owner: &CallerId) -> Self {
        Self { owner: Some(owner.clone()), ..self.clone() }
    }

    /// The items of one `$events` stream, after `ready`. It begins with the requests that are `offered`.
    pub async fn subscribe(
        &self,
        caller: Caller,
        client_id: String,
        offered: impl Future<Output = Vec<OfferedRequest>>,
    ) -> LocalBoxStream<'static, Result<String, StreamCut>> {
        let mut notices = self.items.subscribe();
        let offered = offered.await.into_iter().filter(|it| it.audience.includes(&caller));
        let offered: Vec<_> = offered.map(|request| request.pending.json).collect();
        Box::pin(async_stream::try_stream! {
            for json in &offered {
                yield json.to_string();
            }
            // One that was made while the stream opened comes both ways.
            let mut offered = HashSet::<_>::from_iter(offered);
            loop {
                match &*notices.recv().await.map_err(|_| StreamCut::FellBehind)? {
                    Notice::Item { json, audience, except } => {
                        let is_repeat = !offered.is_empty() && offered.remove(json);
                        if audience.includes(&caller) && !except.includes(&caller, &client_id) && !is_repeat {
                            yield json.to_string();
                        }
                    }
                    Notice::LinkDown(_, Some(owner)) if *owner != caller.id && !caller.has(Role::Admin) => {}
                    Notice::LinkDown(cause, _) => Err(cause.clone())?,
                }
            }
        })
    }

    /// Signals when the pending requests, the workers or their links have changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn signal_change(&self) {
        self.changed.send_replace(());
    }

    /// Ends every stream, since what they have been told of a dsh may no longer hold.
    pub fn cut(&self, cause: DshError) {
        self.send(Notice::LinkDown(cause, self.owner.clone()));
        self.signal_change();
    }

    /// Tells those who could see a session that it is gone.
    pub fn announce_removal(&self, session_id: &SessionId, audience: Audience) {
        let json = SessionNotice::removal_item(session_id).into();
        self.send(Notice::Item { json, audience, except: Except::Nobody });
    }

    pub(super) fn has_streams(&self) -> bool {
        self.items.receiver_count() > 0
    }

    pub(super) fn send(&self, notice: Notice) {
        let _ = self.items.send(Arc::new(notice));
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
