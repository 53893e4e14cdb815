//! Holds the pending requests and their audiences. Each call to dsh runs by itself, and holds up nothing else.

use std::collections::HashSet;

use actix::prelude::*;
use futures_util::StreamExt;
use tokio::sync::oneshot;
use tracing::warn;

use super::OfferedRequest;
use super::lookup::{Input, Lookup};
use super::notices::{Except, Notice};
use crate::actors::worker::link::Link;
use crate::actors::worker::watcher::ActiveSessions;
use crate::domain::audit::Entry;
use crate::domain::rules::DecidedBy;
use crate::dsh::request::{Request, Verdict};
use crate::dsh::{Address, DshError};
use crate::ids::SessionId;
use crate::retry::Backoff;

pub struct SwitchboardActor {
    link: Link,
    lookup: Lookup,
    active: ActiveSessions,
    /// `None` while the link is down.
    requests: Option<Vec<Held>>,
    list_read: Option<ListRead>,
}

/// A pending request.
struct Held {
    request: OfferedRequest,
    /// Browsers have been told of it. False while the relay gives its own answer.
    is_offered: bool,
}

/// The reading of dsh's session list, which tells what happened while the link was down.
struct ListRead {
    /// An attempt, or the wait before the next.
    task: SpawnHandle,
    backoff: Backoff,
    /// The sessions that have started or stopped since the attempt began.
    newer: HashSet<SessionId>,
}

impl Actor for SwitchboardActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let lookup = self.lookup.clone();
        ctx.add_stream(self.link.events().then(move |event| lookup.clone().event(event)));
    }
}

impl StreamHandler<Input> for SwitchboardActor {
    fn handle(&mut self, input: Input, ctx: &mut Context<Self>) {
        match input {
            Input::Up => {
                self.requests = Some(Vec::new());
                self.lookup.notices.signal_change();
                self.read_list(Backoff::default(), ctx);
            }
            Input::Down => {
                self.list_read.take().map(|read| ctx.cancel_future(read.task));
                if self.requests.take().is_some() {
                    self.lookup.notices.cut(self.link.down_cause());
                }
            }
            Input::Session(notice, json, audience) => {
                if let Some(is_running) = notice.is_running() {
                    self.set_running(notice.session_id(), is_running, ctx);
                }
                if let Some(audience) = audience {
                    self.send(Notice::Item { json, audience, except: Except::Nobody });
                }
            }
            Input::Asked(request, verdict) => {
                let request_id = request.pending.request.request_id.clone();
                self.requests.iter_mut().for_each(|all| {
                    all.push(Held { request: (*request).clone(), is_offered: false })
                });
                match verdict {
                    Some(verdict) => self.answer(&request, verdict, ctx),
                    None => {
                        self.offer(&request_id);
                        // dsh's list may have arrived during the first lookup.
                        self.look_up_if_ownerless(*request, ctx);
                    }
                }
            }
            Input::Settled(request_id) => self.settle(&request_id, Except::Nobody),
        }
    }
}

impl SwitchboardActor {
    pub(super) fn new(link: Link, lookup: Lookup, active: ActiveSessions) -> Self {
        Self { link, lookup, active, requests: None, list_read: None }
    }

    fn read_list(&mut self, backoff: Backoff, ctx: &mut Context<Self>) {
        let (link, directory) = (self.link.clone(), self.lookup.directory.clone());
        let reading = async move {
            let sessions = link.sessions().await?;
            directory.learn_parents(sessions.iter().map(|session| &session.summary));
            Ok(sessions
                .into_iter()
                .map(|session| session.summary)
                .filter(|session| session.running)
                .map(|session| session.session_id)
                .collect())
        };
        let task = ctx.spawn(
            reading
                .into_actor(self)
                .map(|running, switchboard, ctx| switchboard.take_list(running, ctx)),
        );
        let earlier = self.list_read.replace(ListRead { task, backoff, newer: HashSet::new() });
        earlier.map(|read| ctx.cancel_future(read.task));
    }

    fn take_list(
        &mut self,
        running: Result<HashSet<SessionId>, DshError>,
        ctx: &mut Context<Self>,
    ) {
        let Some(ListRead { mut backoff, newer, .. }) = self.list_read.take() else { return };
        match running {
            Ok(running) => {
                self.lookup.directory.replace_running(self.link.worker, running, newer);
                for request in self.offered().into_iter().flatten() {
                    self.look_up_if_ownerless(request, ctx);
                }
            }
            Err(error) => {
                let wait = backoff.next_wait();
                warn!(%error, retry_in = ?wait, "cannot read dsh's sessions");
                let task = ctx.run_later(wait, |switchboard, ctx| {
                    if let Some(read) = switchboard.list_read.take() {
                        switchboard.read_list(read.backoff, ctx);
                    }
                });
                self.list_read = Some(ListRead { task, backoff, newer });
            }
        }
    }

    /// The list may have shown that such a request is of someone's subagent.
    fn look_up_if_ownerless(&mut self, request: OfferedRequest, ctx: &mut Context<Self>) {
        if request.audience.owner.is_some() {
            return;
        }
        let lookup = self.lookup.clone();
        let looking = async move { lookup.request(request.pending).await };
        ctx.spawn(looking.into_actor(self).map(|found, switchboard, ctx| {
            let Input::Asked(found, verdict) = found else { return };
            let OfferedRequest { pending, audience } = (*found).clone();
            let held = switchboard.find(&pending.request.request_id);
            let Some(held) = held.filter(|held| held.request.audience.owner.is_none()) else {
                return;
            };
            let except =
                Except::Audience(std::mem::replace(&mut held.request.audience, audience.clone()));
            switchboard.send(Notice::Item { json: pending.json, audience, except });
            switchboard.lookup.notices.signal_change();
            if let Some(verdict) = verdict {
                switchboard.answer(&found, verdict, ctx);
            }
        }));
    }

    fn set_running(&mut self, session_id: &SessionId, is_running: bool, ctx: &mut Context<Self>) {
        let (directory, id) = (self.lookup.directory.clone(), session_id.clone());
        directory.set_running(self.link.worker, &id, is_running);
        self.list_read.iter_mut().for_each(|read| _ = read.newer.insert(id.clone()));
        if !is_running {
            return;
        }
        let (activity, active, link) =
            (directory.activity(&id), self.active.clone(), self.link.clone());
        ctx.spawn(fut::wrap_future(async move {
            // Without `dsh.follow`, nothing else would bring a browser's turn to the journal.
            if activity.await.is_ok_and(|activity| activity.has_browser_turn) {
                active.report(&link, Address::session(&id));
            }
            // dsh opens turns by itself, as when a job ends or a subagent is stopped.
            if directory.is_deleted(&id).await.unwrap_or(false)
                && let Ok(connection) = link.connection()
            {
                drop(connection.client.cancel_turn(&id).await);
            }
        }));
    }

    /// If dsh does not take the answer, the request is left to a person.
    fn answer(
        &mut self,
        request: &OfferedRequest,
        (verdict, cause): (Verdict, DecidedBy),
        ctx: &mut Context<Self>,
    ) {
        let OfferedRequest { pending, audience } = request;
        let entry = Entry::of_verdict(&pending.request, &verdict)
            .decided_by(cause)
            .agent(&self.lookup.agent.id);
        let owner = audience.owner.as_ref().map_or("", |owner| owner.as_stored());
        let entry = entry.session(&pending.session_id).with("owner", owner);
        let request_id = pending.request.request_id.clone();
        let (link, id) = (self.link.clone(), request_id.clone());
        let answering = async move { link.connection()?.answer(&id, &verdict).await };
        ctx.spawn(answering.into_actor(self).map(move |answered, switchboard, _| match answered {
            Ok(()) => {
                switchboard.lookup.audit.record(entry);
                switchboard.link.withdraw_request(&request_id);
            }
            Err(_) => switchboard.offer(&request_id),
        }));
    }

    fn offer(&mut self, request_id: &str) {
        let Some(held) = self.find(request_id).filter(|held| !held.is_offered) else { return };
        held.is_offered = true;
        let OfferedRequest { pending, audience } = held.request.clone();
        self.send(Notice::Item { json: pending.json, audience, except: Except::Nobody });
        self.lookup.notices.signal_change();
    }

    fn settle(&mut self, request_id: &str, except: Except) {
        let is_it = |held: &mut Held| held.request.pending.request.request_id == request_id;
        let settled = self.requests.as_mut().and_then(|all| all.extract_if(.., is_it).next());
        if let Some(Held { request, is_offered: true }) = settled {
            let json = Request::cancel_item(request_id).into();
            self.send(Notice::Item { json, audience: request.audience, except });
            self.lookup.notices.signal_change();
        }
    }

    fn find(&mut self, request_id: &str) -> Option<&mut Held> {
        self.requests
            .iter_mut()
            .flatten()
            .find(|held| held.request.pending.request.request_id == request_id)
    }

    fn offered(&self) -> Option<Vec<OfferedRequest>> {
        let offered = self.requests.as_ref()?.iter().filter(|held| held.is_offered);
        Some(offered.map(|held| held.request.clone()).collect())
    }

    fn send(&self, notice: Notice) {
        self.lookup.notices.send(notice);
    }
}

#[derive(Message)]
#[rtype("()")]
pub(super) enum Command {
    /// Answered with `None` while the link is down.
    Offered(oneshot::Sender<Option<Vec<OfferedRequest>>>),
    Answered {
        request_id: String,
        client_id: String,
    },
}

impl Handler<Command> for SwitchboardActor {
    type Result = ();

    fn handle(&mut self, command: Command, _: &mut Context<Self>) {
        match command {
            Command::Offered(reply) => drop(reply.send(self.offered())),
            Command::Answered { request_id, client_id } => {
                self.settle(&request_id, Except::Stream(client_id));
                self.link.withdraw_request(&request_id);
            }
        }
    }
}
