//! The switchboard with a link and a directory, against a stand-in for dsh.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::LocalBoxStream;
use serde_json::{Value, json};

use super::*;
use crate::config::{Approvals, Role};
use crate::domain::agent::AgentProfile;
use crate::domain::caller::Caller;
use crate::ids::{CallerId, SessionId};
use crate::testing::{MockDsh, Stores, soon, until};

struct Rig {
    dsh: MockDsh,
    stores: Stores,
    switchboard: Switchboard,
    notices: Notices,
}

impl Rig {
    /// Ann and Bob each own a session, `ann.s` and `bob.s`.
    async fn start(dsh: MockDsh, approvals: Approvals) -> Self {
        let stores = Stores::open().await;
        stores.own_session("ann", "s").await;
        stores.own_session("bob", "s").await;
        let link = dsh.link(&stores.group, stores.metrics.clone()).await;
        let (agent, active) = (
            Arc::new(AgentProfile { approvals, ..AgentProfile::default() }),
            ActiveSessions::channel().0,
        );
        let (directory, notices) = (stores.directory.clone(), Notices::default());
        let lookup = Lookup {
            agent,
            directory,
            notices: notices.clone(),
            unloads: false,
            audit: stores.audit.clone(),
        };
        let switchboard = Switchboard::start(&stores.group, link, lookup, active);
        until("it is up", async || switchboard.offered().await.is_ok()).await;
        Self { dsh, stores, switchboard, notices }
    }

    async fn browser(&self, name: &str, client_id: &str) -> Browser {
        let caller = Caller::new(CallerId::Named(name.into()), Role::Client);
        let offered = async { self.switchboard.offered().await.unwrap() };
        Browser(self.notices.subscribe(caller, client_id.to_owned(), offered).await)
    }
}

struct Browser(LocalBoxStream<'static, Result<String, StreamCut>>);

impl Browser {
    /// The next item's type and the id of its request.
    async fn next(&mut self) -> String {
        let item: Value =
            serde_json::from_str(&soon(self.0.next()).await.unwrap().unwrap()).unwrap();
        format!(
            "{} {}",
            item["type"].as_str().unwrap(),
            item["eventId"].as_str().unwrap_or_default()
        )
    }
}

#[actix::test]
async fn a_request_reaches_its_owners_streams_and_an_answer_withdraws_it_from_the_others() {
    let rig = Rig::start(MockDsh::start(), Approvals::Ask).await;
    let (mut early, mut bob) = (rig.browser("ann", "early").await, rig.browser("bob", "bob").await);
    rig.dsh.ask_approval("ann.s", "anns").await;
    assert_eq!(early.next().await, "waterfall anns");
    let mut late = rig.browser("ann", "late").await;
    assert_eq!(late.next().await, "waterfall anns");

    rig.switchboard.answered("anns", "late");
    assert_eq!(early.next().await, "cancel anns");
    rig.dsh.ask_approval("bob.s", "bobs").await;
    rig.dsh.ask_approval("ann.s", "another").await;
    assert_eq!((&*bob.next().await, &*late.next().await), ("waterfall bobs", "waterfall another"));
}

#[actix::test]
async fn calls_that_dsh_never_answers_hold_up_no_request() {
    let dsh = MockDsh::start();
    dsh.state().hanging = vec!["session/list", "session/cancel", "$events/result"];
    let rig = Rig::start(dsh, Approvals::Allow).await;
    let (bobs, directory) = (SessionId::from("bob.s"), &rig.stores.directory);
    directory.mark_as_gateways(&bobs).await.unwrap();
    directory.delete(std::slice::from_ref(&bobs), &[CallerId::Named("bob".into())]).await.unwrap();
    let mut ann = rig.browser("ann", "ann").await;

    rig.dsh
        .send("0", json!({"type": "emit", "event": "api-session/status", "args": [bobs, true]}))
        .await;
    rig.dsh.ask_approval("bob.s", "automatic").await;
    rig.dsh.ask_approval("ann.s", "anns").await;
    assert_eq!(ann.next().await, "waterfall anns");
    assert_eq!(rig.dsh.called("session/cancel").await["request"]["sessionId"], "bob.s");
    assert_eq!(rig.dsh.called("$events/result").await["outcome"]["value"], "allowed-once");
}

#[actix::test]
async fn a_new_subagents_request_reaches_its_owner_while_writes_are_stuck() {
    let rig = Rig::start(MockDsh::start(), Approvals::Ask).await;
    let mut ann = rig.browser("ann", "ann").await;
    let _writer = rig.stores.db.hold_writer().await;
    let child = json!({"sessionId": "child", "parentSessionId": "ann.s", "origin": "subagent"});
    rig.dsh.send("0", json!({"type": "emit", "event": "api-session/added", "args": [child]})).await;
    rig.dsh.ask_approval("child", "childs").await;
    assert_eq!([ann.next().await, ann.next().await], ["emit ", "waterfall childs"]);
}

#[actix::test]
async fn the_list_is_read_again_after_a_failure_and_gives_a_subagents_request_its_owner() {
    let dsh = MockDsh::start();
    dsh.state().failures.insert("session/list", usize::MAX);
    dsh.state().sessions = vec![
        json!({"sessionId": "child", "parentSessionId": "ann.s", "origin": "subagent", "running": true}),
    ];
    let rig = Rig::start(dsh, Approvals::Ask).await;
    let mut ann = rig.browser("ann", "ann").await;
    rig.dsh.called("session/list").await;
    rig.dsh.ask_approval("child", "childs").await;
    rig.dsh.ask_approval("ann.s", "anns").await;
    assert_eq!(ann.next().await, "waterfall anns");

    rig.dsh.state().failures.clear();
    assert_eq!(ann.next().await, "waterfall childs");
    assert!(rig.stores.directory.activity(&"child".into()).await.unwrap().is_running);
}

#[actix::test]
async fn a_request_that_the_relay_fails_to_answer_is_left_to_a_person() {
    let dsh = MockDsh::start();
    dsh.state().failures.insert("$events/result", 1);
    let rig = Rig::start(dsh, Approvals::Reject).await;
    rig.stores.directory.mark_as_gateways(&"ann.s".into()).await.unwrap();
    let mut ann = rig.browser("ann", "ann").await;
    rig.dsh.ask_approval("ann.s", "anns").await;
    assert_eq!(ann.next().await, "waterfall anns");
    assert_eq!(rig.dsh.called("$events/result").await["outcome"]["value"], "rejected");
}

#[actix::test]
async fn a_lost_link_ends_the_streams() {
    let rig = Rig::start(MockDsh::start(), Approvals::Ask).await;
    let mut ann = rig.browser("ann", "ann").await;
    rig.dsh.close_socket().await;
    assert!(matches!(soon(ann.0.next()).await, Some(Err(StreamCut::LinkDown(_)))));
}
