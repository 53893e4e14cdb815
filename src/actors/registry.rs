//! Finds or starts the actor of each session, and retires the idle ones.
//!
//! Every command passes through here. So the registry knows whether a session that called itself idle
//! has been sent anything since, and retiring one loses nothing.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use actix::prelude::*;
use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::Services;
use super::outbox::Rejection;
use super::session::{Command, Session};
use crate::a2a::A2aError;
use crate::dsh::Address;
use crate::ids::SessionId;

const IDLE_LIFE: Duration = Duration::from_secs(30);

pub struct Registry {
    services: Services,
    sessions: HashMap<SessionId, Live>,
    halted: bool,
}

struct Live {
    address: Addr<Session>,
    commands_sent: u64,
    /// Callers have used it. The others are only followed, and have a limit of their own.
    has_callers: bool,
    idle_since: Option<Instant>,
}

impl Live {
    fn send(&mut self, command: Command) {
        self.commands_sent += 1;
        self.idle_since = None;
        self.has_callers |= matches!(command, Command::Ask(..));
        self.address.do_send(command);
    }
}

impl Actor for Registry {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(IDLE_LIFE / 6, |registry, _| {
            registry.retire_idle(|_, idle| idle >= IDLE_LIFE);
            // By itself, the allocator gives memory back only while it is kept busy.
            mimalloc::collect(true);
        });
    }
}

impl Registry {
    /// `unfinished` are the sessions whose tasks must be picked up.
    pub fn start(services: Services, unfinished: Vec<SessionId>) -> Addr<Self> {
        Self::create(|ctx| {
            let mut registry = Self { services, sessions: HashMap::new(), halted: false };
            for session_id in unfinished {
                registry.session(session_id, ctx).has_callers = true;
            }
            registry
        })
    }

    fn session(&mut self, id: SessionId, ctx: &Context<Self>) -> &mut Live {
        // A panic that got past the session's guard leaves an address that leads nowhere.
        if self.sessions.get(&id).is_some_and(|live| !live.address.connected()) {
            self.sessions.remove(&id);
        }
        let count = self.sessions.len();
        self.sessions.entry(id).or_insert_with_key(|id| {
            self.services.metrics.live_sessions.set(count as i64 + 1);

            let (id, services, registry) = (id.clone(), self.services.clone(), ctx.address());
            let address = Supervisor::start(|_| Session::new(id, services, registry));
            Live { address, commands_sent: 0, has_callers: false, idle_since: None }
        })
    }

    fn retire_idle(&mut self, is_due: impl Fn(&Live, Duration) -> bool) {
        let expired =
            |live: &Live| live.idle_since.is_some_and(|since| is_due(live, since.elapsed()));
        for (_, mut live) in self.sessions.extract_if(|_, live| expired(live)) {
            live.send(Command::Retire);
        }
        self.services.metrics.live_sessions.set(self.sessions.len() as i64);
    }

    fn make_room_for(&mut self, session_id: &SessionId, for_callers: bool) -> Result<(), A2aError> {
        let limit = self.services.config.limits.live_sessions;
        let is_full = |Self { sessions, .. }: &Self| {
            sessions.len() >= limit
                && sessions.get(session_id).is_none_or(|live| for_callers && !live.has_callers)
                && sessions.values().filter(|live| live.has_callers == for_callers).count() >= limit
        };
        if self.halted {
            return Err(A2aError::Unavailable("the relay is stopping".to_owned()));
        }
        if is_full(self) {
            self.retire_idle(|live, _| live.has_callers == for_callers);
        }
        if is_full(self) {
            let problem = format!("{limit} contexts have unfinished tasks (limits.live_sessions)");
            return Err(A2aError::Busy(problem));
        }
        Ok(())
    }
}

#[derive(Message)]
#[rtype("()")]
pub(super) struct Route {
    pub session_id: SessionId,
    pub command: Command,
}

impl Handler<Route> for Registry {
    type Result = ();

    fn handle(&mut self, Route { session_id, command }: Route, ctx: &mut Context<Self>) {
        match self.make_room_for(&session_id, true) {
            Ok(()) => self.session(session_id, ctx).send(command),
            Err(error) => command.reject(Rejection::Error(error)),
        }
    }
}

/// A session is active in dsh. If there is no room to follow it, a later sweep reads it.
#[derive(Message)]
#[rtype("()")]
pub(super) struct Observe(pub Address);

impl Handler<Observe> for Registry {
    type Result = ();

    fn handle(&mut self, Observe(address): Observe, ctx: &mut Context<Self>) {
        if self.make_room_for(address.session_id(), false).is_ok() {
            self.session(address.session_id().to_owned(), ctx).send(Command::Observe(address));
        }
    }
}

/// A session has nothing to do and nothing left to write.
#[derive(Message)]
#[rtype("()")]
pub(super) struct Idle {
    pub session_id: SessionId,
    pub commands_seen: u64,
}

impl Handler<Idle> for Registry {
    type Result = ();

    fn handle(&mut self, idle: Idle, _: &mut Context<Self>) {
        if let Some(live) = self.sessions.get_mut(&idle.session_id)
            && live.commands_sent == idle.commands_seen
        {
            live.idle_since.get_or_insert_with(Instant::now);
        }
    }
}

/// The relay is stopping. Answered once every session has written its state and ended its streams.
#[derive(Message)]
#[rtype("()")]
pub struct Halt {
    pub dsh_stops_too: bool,
}

impl Handler<Halt> for Registry {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, Halt { dsh_stops_too }: Halt, _: &mut Context<Self>) -> Self::Result {
        self.halted = true;
        let halts = join_all(self.sessions.values_mut().map(|live| {
            let (done, halted) = oneshot::channel();
            live.send(Command::Halt { dsh_stops_too, done });
            halted
        }));
        Box::pin(async move { drop(halts.await) })
    }
}

/// A session's context has gone to another node. Answered once the session will write no more.
#[derive(Message)]
#[rtype("()")]
pub(super) struct Abandon(pub SessionId);

impl Handler<Abandon> for Registry {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, Abandon(session_id): Abandon, _: &mut Context<Self>) -> Self::Result {
        let (done, abandoned) = oneshot::channel();
        if let Some(live) = self.sessions.get_mut(&session_id) {
            live.send(Command::Abandon(done));
        }
        Box::pin(async move { drop(abandoned.await) })
    }
}
