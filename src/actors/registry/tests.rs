//! The registry alone. The test plays its sessions.

use std::cell::RefCell;
use std::rc::Rc;

use super::*;
use crate::actors::session::Command as SessionCommand;
use crate::actors::worker::link::Link;
use crate::dsh::{Address, DshError};
use crate::testing::{soon, submitted};

/// Passes on each command that it gets, with its session's id.
struct FakeSession(SessionId, mpsc::UnboundedSender<(SessionId, SessionCommand)>);

impl Actor for FakeSession {
    type Context = Context<Self>;
}

impl Handler<SessionCommand> for FakeSession {
    type Result = ();

    fn handle(&mut self, command: SessionCommand, _: &mut Context<Self>) {
        let _ = self.1.send((self.0.clone(), command));
    }
}

type Started = Rc<RefCell<Vec<(SessionId, Recipient<Idle>)>>>;

struct Rig {
    registry: Registry,
    started: Started,
    commands: mpsc::UnboundedReceiver<(SessionId, SessionCommand)>,
}

impl Rig {
    fn new(limit: usize) -> Self {
        let ((sender, commands), started) = (mpsc::unbounded_channel(), Started::default());
        let log = started.clone();
        let registry = Registry::start(
            &ActorGroup::default(),
            limit,
            Arc::default(),
            move |_, id, registry| {
                log.borrow_mut().push((id.clone(), registry));
                Some(FakeSession(id, sender.clone()).start().recipient())
            },
        );
        Self { registry, started, commands }
    }

    /// Returns the registry's refusal, if any, and the sessions that it retired meanwhile.
    async fn ask(&mut self, id: &str) -> (Option<A2aError>, Vec<SessionId>) {
        let mut record = submitted(id);
        record.context.session_id = id.into();
        let mut asking = Box::pin(self.registry.ask(Ask::Watch(record), None, Until::Terminal));
        let mut retired = Vec::new();
        loop {
            tokio::select! {
                biased;
                Some((id, command)) = self.commands.recv() => match command {
                    SessionCommand::Retire => retired.push(id),
                    other => other.reject(Rejection::NotLive),
                },
                answer = &mut asking => match answer {
                    Err(Rejection::Error(error)) => return (Some(error), retired),
                    _ => return (None, retired),
                },
            }
        }
    }

    fn report_idle(&self, id: &str, commands_seen: u64) {
        self.started.borrow()[0].1.do_send(Idle { session_id: id.into(), commands_seen });
    }

    fn started(&self) -> Vec<SessionId> {
        self.started.borrow().iter().map(|(id, _)| id.clone()).collect()
    }
}

#[actix::test]
async fn a_session_is_started_once_and_only_an_idle_one_makes_room() {
    let mut rig = Rig::new(1);
    for _ in 0..2 {
        assert_eq!(rig.ask("a").await, (None, vec![]));
    }
    // It called itself idle before it had seen the second command.
    rig.report_idle("a", 1);
    assert!(matches!(rig.ask("b").await.0, Some(A2aError::Busy(_))));
    rig.report_idle("a", 2);
    assert_eq!(rig.ask("b").await, (None, vec!["a".into()]));
    assert_eq!(rig.started(), ["a", "b"]);
}

fn observation(id: &str) -> Observation {
    let (group, metrics) = Default::default();
    let link = Link::start(&group, Default::default(), DshError::Disabled, metrics);
    Observation { link, address: Address::session(&id.into()) }
}

#[actix::test]
async fn followed_sessions_have_a_limit_of_their_own() {
    let mut rig = Rig::new(1);
    for id in ["followed", "one too many"] {
        rig.registry.observe(observation(id));
    }
    assert_eq!(rig.ask("asked").await.0, None);
    assert_eq!(rig.started(), ["followed", "asked"]);
}

#[actix::test]
async fn nothing_is_followed_before_the_unfinished_sessions_are_resumed() {
    let (mut rig, (active, reported)) = (Rig::new(5), mpsc::unbounded_channel());
    active.send(observation("active")).unwrap();
    rig.registry.resume(vec![(Namespace::default(), "unfinished".into())], reported);
    assert!(matches!(soon(rig.commands.recv()).await, Some((_, SessionCommand::Observe(_)))));
    assert_eq!(rig.started(), ["unfinished", "active"]);
}

#[actix::test]
async fn a_halt_waits_for_every_session_and_then_nothing_is_taken() {
    let mut rig = Rig::new(5);
    rig.ask("a").await;
    let registry = rig.registry.clone();
    let halting = actix::spawn(async move { registry.halt().await });
    let Some((_, SessionCommand::Halt(done))) = soon(rig.commands.recv()).await else { panic!() };
    assert!(matches!(rig.ask("a").await.0, Some(A2aError::Unavailable(_))));
    assert!(!halting.is_finished());
    done.send(()).unwrap();
    soon(halting).await.unwrap();
}
