//! The work that a release left unfinished, and its conversations, with a dsh that the relay launches.

use super::fixture::*;
use crate::support::*;

/// A request is gone with the dsh that made it, and its task keeps what it had.
async fn assert_request_is_gone(client: &A2a, asking: &Value) {
    let failed = client.when(asking, has_ended).await;
    assert_interrupted(&failed);
    assert_keeps(&failed["history"], &with_reason(&asking["history"], &failed));
    assert_keeps(&failed["artifacts"], &asking["artifacts"]);
}

/// Each message that is sent again gives its first task, and those that had ended are unchanged.
async fn assert_repeats_are_known(client: &A2a, entries: &[&Value]) {
    for entry in entries {
        let (task, stored) = (client.send(entry["message"].clone()).await, &entry["task"]);
        assert_eq!(task["id"], stored["id"]);
        if has_ended(stored) {
            assert_keeps(&task, stored);
        }
    }
}

/// Each state, or the name of each artifact.
fn outline(letters: &[Letter]) -> Vec<&str> {
    let bodies = letters.iter().map(|letter| &letter.body);
    bodies
        .map(|body| match body.get("statusUpdate") {
            Some(update) => state(update),
            None => text(&body["artifactUpdate"]["artifact"]["name"]),
        })
        .collect()
}

#[tokio::test]
async fn the_anonymous_callers_work_goes_on() {
    for release in Release::all() {
        let (setup, inbox) = release.install(Setup::launching()).await;
        let relay = setup.start();
        assert_request_is_gone(&relay, release.task("anonymous-asking")).await;
        let queued = relay.settled(release.task("anonymous-queued")).await;
        assert_eq!((state(&queued), &*answer(&queued)), ("COMPLETED", "prompts seen: 2"));
        assert!(!relay.workspace(&queued).join("a.txt").exists(), "nobody allowed the write");
        assert_repeats_are_known(&relay, &release.entries_of("")).await;
        assert_eq!(answer(&relay.send(after(&queued, "@count")).await), "prompts seen: 3");

        let finished = release.task("anonymous-finished");
        assert_eq!(answer(&relay.send(after(finished, "@count")).await), "prompts seen: 2");
        let read = tool("read", json!({"file_path": "a.txt"}));
        assert_contains(answer(&relay.send(after(finished, &read)).await), "alpha");

        // This config was made in A2A 0.3, and had been told that its task was submitted.
        let letters = inbox.until("/push/anonymous-queued", "completed").await;
        let states: Vec<_> = letters.iter().map(|letter| state(&letter.body)).collect();
        assert_eq!(states, ["working", "completed"]);
    }
}

#[tokio::test]
async fn a_tokens_work_goes_on_and_no_notification_comes_twice() {
    for release in Release::all() {
        let (setup, inbox) = release.install(Setup::launching()).await;
        let (relay, ann) = start_for("ann", setup);
        assert_request_is_gone(&ann, release.task("ann-asking")).await;
        let queued = ann.settled(release.task("ann-queued")).await;
        assert_eq!((state(&queued), &*answer(&queued)), ("COMPLETED", "images: 1"));
        assert_repeats_are_known(&ann, &release.entries_of("ann")).await;
        assert_eq!(answer(&ann.send(after(&queued, "@count")).await), "prompts seen: 2");
        let bobs = relay.caller("bob").send(after(&queued, "@count")).await;
        assert_eq!(answer(&bobs), "prompts seen: 1");

        // The first of these had been waiting for a receiver that was down.
        let letters = inbox.until("/down/ann-queued", "COMPLETED").await;
        assert_eq!(outline(&letters), ["SUBMITTED", "WORKING", "answer", "COMPLETED"]);
        for Letter { headers, .. } in &letters {
            assert_eq!(headers["authorization"], "Bearer key-of-ann-queued");
            assert_eq!(headers["x-a2a-notification-token"], "token-of-ann-queued");
        }
        assert_eq!(outline(&inbox.until("/push/ann-asking", "FAILED").await), ["FAILED"]);
        assert_eq!(outline(&inbox.taken("/push/ann-presented")), [""; 0]);
    }
}

#[tokio::test]
async fn a_gateway_session_keeps_its_owner_its_attachment_and_its_memory() {
    for release in Release::all() {
        let (setup, _inbox) = release.install(Setup::launching()).await;
        let (relay, ann) = start_for("ann", setup);
        let (bob, gateway) = (relay.caller("bob"), &release.expected["gateway"]);
        let (session, deleted) = (text(&gateway["session"]), text(&gateway["deleted"]));

        // Her other session is that of her A2A context.
        let listed = ann.sessions().await;
        let has = |id: &str| listed.iter().any(|listed| listed == id);
        assert_eq!((listed.len(), has(session), has(deleted)), (2, true, false), "{listed:?}");
        assert_eq!(bob.sessions().await, [""; 0]);

        let console = ann.console("sessions", json!({"limit": 10})).await;
        let line = items(&console["value"]["sessions"]).iter().find(|line| line["id"] == session);
        let shown = json!({"origin": "gateway", "owner": "ann", "title": "Scripted title"});
        assert_keeps(line.unwrap(), &shown);

        let wanted = json!({"sessionId": session, "attachmentId": gateway["attachmentId"]});
        let refusal = bob.try_call("session/attachment", json!({"request": wanted})).await;
        assert_eq!(refusal["error"]["code"], "session/not-found");
        let image = ann.call("session/attachment", wanted).await;
        assert_eq!(decoded(&image["data"]), decoded(&gateway["attachment"]));

        let mut socket = ann.socket().await;
        socket.follow(session).await;
        ann.prompt(session, "@count").await;
        assert_eq!(socket.turn(session).await.0, "prompts seen: 2");
        assert_eq!(answer(&ann.send(in_context(session, "@count")).await), "prompts seen: 3");
    }
}
