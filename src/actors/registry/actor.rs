//! The table of live sessions.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::{mpsc, oneshot};

use crate::a2a::A2aError;
use crate::actors::mailbox::{Stopped, into_stream};
use crate::actors::session::{self, Idle, Rejection};
use crate::actors::worker::Observation;
use crate::domain::context::Namespace;
use crate::ids::SessionId;
use crate::metrics::Metrics;

const IDLE_LIFE: Duration = Duration::from_secs(30);

type StartSession =
    Box<dyn Fn(&Namespace, SessionId, Recipient<Idle>) -> Option<Recipient<session::Command>>>;

pub struct RegistryActor {
    /// `limits.live_sessions`
    limit: usize,
    metrics: Arc<Metrics>,
    start_session: StartSession,
    sessions: HashMap<SessionId, LiveSession>,
    halted: bool,
}

struct LiveSession {
    address: Recipient<session::Command>,
    commands_sent: u64,
    /// Callers have used it. The others are only followed, and have a limit of their own.
    has_callers: bool,
    idle_since: Option<Instant>,
}

impl LiveSession {
    fn send(&mut self, command: session::Command) {
        self.commands_sent += 1;
        self.idle_since = None;
        self.has_callers |= matches!(command, session::Command::Ask(..));
        self.address.do_send(command);
    }
}

impl Actor for RegistryActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(IDLE_LIFE / 6, |registry, _| {
            registry.retire_idle(|_, idle| idle >= IDLE_LIFE)
        });
    }
}

/// No session outlives the registry, since the stores are closed next.
impl Drop for RegistryActor {
    fn drop(&mut self) {
        self.sessions.values_mut().for_each(|live| live.send(session::Command::Retire));
    }
}

impl RegistryActor {
    pub fn new(limit: usize, metrics: Arc<Metrics>, start_session: StartSession) -> Self {
        Self { limit, metrics, start_session, sessions: HashMap::new(), halted: false }
    }

    fn session(
        &mut self,
        namespace: &Namespace,
        id: SessionId,
        ctx: &Context<Self>,
    ) -> Result<&mut LiveSession, A2aError> {
        // A panic that got past the session's guard leaves an address that leads nowhere.
        if self.sessions.get(&id).is_some_and(|live| !live.address.connected()) {
            self.sessions.remove(&id);
        }
        let count = self.sessions.len();
        let place = match self.sessions.entry(id) {
            Entry::Occupied(live) => return Ok(live.into_mut()),
            Entry::Vacant(place) => place,
        };
        let address =
            (self.start_session)(namespace, place.key().clone(), ctx.address().recipient())
                .ok_or_else(|| A2aError::no_agent(&namespace.agent))?;
        self.metrics.live_sessions.set(count as i64 + 1);
        Ok(place.insert(LiveSession {
            address,
            commands_sent: 0,
            has_callers: false,
            idle_since: None,
        }))
    }

    fn observe(&mut self, observation: Observation, ctx: &Context<Self>) {
        let (namespace, id) =
            (&observation.link.namespace(), observation.address.session_id().clone());
        if let Ok(live) =
            self.make_room_for(&id, false).and_then(|()| self.session(namespace, id, ctx))
        {
            live.send(session::Command::Observe(observation));
        }
    }

    fn retire_idle(&mut self, is_due: impl Fn(&LiveSession, Duration) -> bool) {
        let expired =
            |live: &LiveSession| live.idle_since.is_some_and(|since| is_due(live, since.elapsed()));
        for (_, mut live) in self.sessions.extract_if(|_, live| expired(live)) {
            live.send(session::Command::Retire);
        }
        self.metrics.live_sessions.set(self.sessions.len() as i64);
    }

    fn make_room_for(&mut self, session_id: &SessionId, for_callers: bool) -> Result<(), A2aError> {
        let limit = self.limit;
        let is_full = |Self { sessions, .. }: &Self| {
            sessions.len() >= limit
                && sessions.get(session_id).is_none_or(|live| for_callers && !live.has_callers)
                && sessions.values().filter(|live| live.has_callers == for_callers).count() >= limit
        };
        if self.halted {
            return Err(Stopped.into());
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
pub enum Command {
    Resume {
        unfinished: Vec<(Namespace, SessionId)>,
        active: mpsc::UnboundedReceiver<Observation>,
    },
    Route(Namespace, SessionId, session::Command),
    Observe(Observation),
    Abandon(SessionId, Option<Namespace>, oneshot::Sender<()>),
    /// Answered with a channel for each session, which ends when that one has halted.
    Halt(oneshot::Sender<Vec<oneshot::Receiver<()>>>),
}

impl Handler<Command> for RegistryActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Resume { unfinished, active } => {
                for (namespace, session_id) in unfinished {
                    if let Ok(live) = self.session(&namespace, session_id, ctx) {
                        live.has_callers = true;
                    }
                }
                ctx.add_stream(into_stream(active));
            }
            Command::Route(namespace, id, command) => {
                match self.make_room_for(&id, true).and_then(|()| self.session(&namespace, id, ctx))
                {
                    Ok(live) => live.send(command),
                    Err(error) => command.reject(Rejection::Error(error)),
                }
            }
            Command::Observe(observation) => self.observe(observation, ctx),
            Command::Abandon(session_id, namespace, done) => {
                if let Some(namespace) = namespace {
                    let _ = self.session(&namespace, session_id.clone(), ctx);
                }
                if let Some(live) = self.sessions.get_mut(&session_id) {
                    live.send(session::Command::Abandon(done));
                }
            }
            Command::Halt(reply) => {
                self.halted = true;
                let halt = |live: &mut LiveSession| {
                    let (done, halted) = oneshot::channel();
                    live.send(session::Command::Halt(done));
                    halted
                };
                let _ = reply.send(self.sessions.values_mut().map(halt).collect());
            }
        }
    }
}

impl StreamHandler<Observation> for RegistryActor {
    fn handle(&mut self, observation: Observation, ctx: &mut Context<Self>) {
        self.observe(observation, ctx);
    }

    /// By default the end of a stream stops the actor.
    fn finished(&mut self, _: &mut Context<Self>) {}
}

impl Handler<Idle> for RegistryActor {
    type Result = ();

    fn handle(&mut self, idle: Idle, _: &mut Context<Self>) {
        if let Some(live) = self.sessions.get_mut(&idle.session_id)
            && live.commands_sent == idle.commands_seen
        {
            live.idle_since.get_or_insert_with(Instant::now);
        }
    }
}
