//! The callers who do not speak A2A: a browser, and another dsh's webhook plugin.

use fastrand::Rng;

use super::client::{Client, pause};
use super::ledger::{GatewayPrompt, Ledger, MissingSession, now};
use crate::support::*;

pub async fn gateway(client: &Client, ledger: &Ledger, rng: &mut Rng) {
    let (asked_at, session) = (now(), client.create_session().await);
    for _ in 0..rng.u8(1..5) {
        let (mark, sent_at) = (unique(), now());
        let request = prompt_request(&session, &format!("@stream 20 20\n{mark}"));
        // Never sent again: it goes straight to dsh, which does not always recognise a repeat.
        let result = client.gateway("session/prompt", &request).await;
        if let Some(refusal) = result.as_ref().filter(|result| result["ok"] != true) {
            assert_eq!(refusal["error"]["code"], "session/not-found", "{request}: {refusal}");
            let missing = MissingSession { session, asked_at, missed_at: now() };
            ledger.borrow_mut().missing.push(missing);
            return;
        }
        let acknowledged_at = result.map(|_| now());
        let prompt = GatewayPrompt { session: session.clone(), mark, sent_at, acknowledged_at };
        ledger.borrow_mut().prompts.push(prompt);
        pause(rng.u64(300..1200)).await;
    }
}

/// One session's log in batches, out of order, and some of them twice.
pub async fn webhooks(client: &Client, ledger: &Ledger, rng: &mut Rng) {
    let mut log = Log::new(&unique());
    for turn in 1..rng.u8(2..5) {
        let id = format!("call-{turn}");
        log.event("turn/start", json!({"turn": turn})).user(&unique(), "go");
        if rng.bool() {
            log.failed_attempt();
        }
        log.model(&unique(), json!([call_block(&id)]))
            .event("tool/call", json!({"callId": id, "name": "bash", "arguments": "{}"}))
            .result(&id, "a.txt")
            .says(&unique(), "done")
            .event("turn/end", json!({"turn": turn, "reason": {"kind": "completed"}}));
    }
    let (mut batches, mut from) = (Vec::new(), 0);
    while from < log.events.len() {
        let to = log.events.len().min(from + rng.usize(1..6));
        batches.push(log.batch(from..to));
        if rng.u8(..4) == 0 {
            batches.push(log.batch(from.saturating_sub(1)..to));
        }
        from = to;
    }
    rng.shuffle(&mut batches);
    for batch in &batches {
        client.insist(batch, async || client.post("/webhooks/dsh", batch).await).await;
        pause(rng.u64(..60)).await;
    }
    ledger.borrow_mut().webhooks.push(log);
}
