//! Gets each task a worker, and follows the session on that one, or else on the one that it is active in.

use std::time::Duration;

use actix::prelude::*;
use futures_util::{StreamExt, stream};

use super::{Input, Session, pause};
use crate::actors::pool::{Lease, LeaseRequest, Purpose};
use crate::actors::worker::Observation;
use crate::actors::worker::feed::{self, Follow, NewSession};
use crate::actors::worker::link::{Link, RequestNotice};
use crate::domain::task::Conversation;
use crate::dsh::{Address, DshError};

impl Session {
    pub(super) fn lease_if_wanted(&mut self, ctx: &mut Context<Self>) {
        let Some(conversation) = &self.volatile.conversation else { return };
        let context =
            conversation.context_to_follow().map(|it| (it.owner.clone(), it.workspace.clone()));
        if context.is_none() || (conversation.awaits_lease() && self.volatile.lease.is_some()) {
            self.give_back(ctx);
        }
        let Some((owner, workspace)) = context.filter(|_| self.volatile.leasing.is_none()) else {
            return;
        };
        let (home, request) =
            (self.home.clone(), LeaseRequest::new(Purpose::Task, &owner, &self.id));
        let number = self.volatile.lease_number;
        let leasing = Box::pin(async move {
            home.check_workspace(&workspace)?;
            home.lease(request).await
        });
        let inputs = async_stream::stream! {
            let lease = leasing.await;
            let revoked = lease.as_ref().ok().map(Lease::revoked);
            yield Input::Lease(number, Some(lease));
            if let Some(revoked) = revoked {
                revoked.await;
                yield Input::Lease(number, None);
            }
        };
        self.volatile.leasing = Some(Self::listen(inputs, ctx));
    }

    /// `None` says that the lease's worker has ended.
    pub(super) fn take_lease(
        &mut self,
        lease: Option<Result<Lease, DshError>>,
        ctx: &mut Context<Self>,
    ) {
        match lease {
            Some(Ok(lease)) => {
                self.leave_other_worker(&lease.link, ctx);
                self.volatile.lease = Some(lease);
                self.tell(Conversation::leased);
            }
            // The pool has closed, so the task is left for the next start.
            Some(Err(error)) if error.is_outage() => {}
            Some(Err(error)) => {
                self.give_back(ctx);
                self.tell(|conversation| conversation.give_up(&error.to_string()));
            }
            None => {
                if let Some(limit) =
                    self.volatile.lease.as_ref().and_then(|it| it.exceeded.get().copied())
                {
                    self.tell(|conversation| conversation.give_up(&limit.to_string()));
                }
                self.give_back(ctx);
                self.observed = None;
                self.close_feed(Duration::ZERO, ctx);
                self.tell(Conversation::lease_revoked);
            }
        }
    }

    pub(super) fn observe(&mut self, observation: Observation, ctx: &mut Context<Self>) {
        if self.volatile.lease.is_none() {
            self.leave_other_worker(&observation.link, ctx);
        }
        self.observed = Some(observation);
    }

    /// dsh pays for every open stream with each event of any session. A subagent's stays open, since dsh
    /// unloads one at once, when its last events may still be on their way.
    pub(super) fn unloaded(&mut self, ctx: &mut Context<Self>) {
        let is_subagent = |it: &Observation| matches!(it.address, Address::Subagent { .. });
        let is_needed = self.volatile.leasing.is_some() || self.observed.iter().any(is_subagent);
        if self.home.is_launched() && !is_needed {
            self.observed = None;
            self.close_feed(Duration::ZERO, ctx);
        }
    }

    pub(super) fn follow_if_wanted(&mut self, ctx: &mut Context<Self>) {
        let Some(conversation) =
            self.volatile.conversation.as_ref().filter(|_| self.volatile.feed.is_none())
        else {
            return;
        };
        let (link, address, create) = match (conversation.context_to_follow(), &self.observed) {
            (Some(context), _) => {
                let Some(lease) = &self.volatile.lease else { return };
                let archiver = self.shared.storage.archiver.clone();
                let create = NewSession {
                    context: context.clone(),
                    preset: self.home.agent.preset.clone(),
                    archiver: archiver
                        .filter(|_| self.home.is_launched() && conversation.continues()),
                };
                (lease.link.clone(), Address::session(&self.id), Some(create))
            }
            (None, Some(Observation { link, address })) => (link.clone(), address.clone(), None),
            (None, None) => return,
        };
        let follow = Follow {
            deltas: matches!(address, Address::Session { .. }),
            address,
            start: conversation.follow_from(),
            journal: Some(self.shared.journal.clone()),
            create,
        };
        self.watch_requests(&link, ctx);
        let (number, delay) =
            (self.volatile.feed_number, std::mem::take(&mut self.volatile.feed_delay));
        let items = feed::follow(link, follow).map(Some).chain(stream::iter([None]));
        let items =
            stream::once(Box::pin(pause(delay))).flat_map(|()| stream::empty()).chain(items);
        self.volatile.feed =
            Some(Self::listen(items.map(move |item| Input::Feed(number, item)), ctx));
    }

    fn tell(&mut self, news: impl FnOnce(&mut Conversation)) {
        if let Some(conversation) = &mut self.volatile.conversation {
            news(conversation);
        }
    }

    fn give_back(&mut self, ctx: &mut Context<Self>) {
        self.volatile.lease = None;
        if let Some(leasing) = self.volatile.leasing.take() {
            ctx.cancel_future(leasing);
            self.volatile.lease_number += 1;
        }
    }

    /// A stream from a worker that has let go of the session stays open, and silent.
    fn leave_other_worker(&mut self, link: &Link, ctx: &mut Context<Self>) {
        self.observed.take_if(|observed| observed.link.worker != link.worker);
        if self.volatile.followed_on.is_some_and(|(worker, _)| worker != link.worker) {
            self.close_feed(Duration::ZERO, ctx);
        }
    }

    fn watch_requests(&mut self, link: &Link, ctx: &mut Context<Self>) {
        let worker = link.worker;
        match self.volatile.followed_on {
            Some((followed, _)) if followed == worker => return,
            Some((_, watching)) => _ = ctx.cancel_future(watching),
            None => {}
        }
        self.tell(Conversation::requests_unknown);
        let notices = link.watch_requests(&self.id).map(|notice| match notice {
            RequestNotice::Asked(request) => Input::report(|it| it.request(*request)),
            RequestNotice::Withdrawn(id) => Input::report(move |it| it.request_withdrawn(&id)),
            RequestNotice::LinkDown => Input::report(Conversation::requests_unknown),
            RequestNotice::Unloaded => Input::Unloaded,
        });
        self.volatile.followed_on = Some((worker, Self::listen(notices, ctx)));
    }
}
