//! The journal of a release, and the mirror and the traces that were made from it.

use std::collections::BTreeMap;
use std::path::Path;

use super::fixture::*;
use crate::support::*;

async fn mirror_at(folder: &Path, name: &str) -> Database {
    Database::connect(&format!("sqlite:{}", folder.join(name).display())).await
}

/// Each session's messages and rollups.
async fn rows(mirror: &mut Database) -> BTreeMap<String, (Vec<Value>, Vec<Value>)> {
    let mut rows = BTreeMap::new();
    for session in mirror.run("SELECT DISTINCT session_id FROM ai_messages").await {
        let session = session[0].clone().unwrap();
        rows.insert(session.clone(), mirror.outcome(&session).await);
    }
    assert!(!rows.is_empty());
    rows
}

fn tokens(messages: &[Value]) -> u64 {
    let kinds = ["inputTokens", "cacheReadTokens", "outputTokens"];
    messages.iter().flat_map(|row| kinds.map(|kind| row["tokens"][kind].as_u64())).flatten().sum()
}

#[tokio::test]
async fn the_mirror_keeps_its_rows_and_counts_nothing_twice() {
    for release in Release::all() {
        let (setup, _inbox) = release.install(Setup::launching()).await;
        let before = rows(&mut mirror_at(setup.folder(), "data/mirror.db").await).await;
        let (relay, ann) = start_for("ann", setup);
        // The release stopped with a task waiting in each of the two contexts named "chosen".
        ann.settled(release.task("ann-queued")).await;
        eventually("the mirror has both answers", async || {
            let sql = "SELECT 1 FROM ai_messages WHERE content IN ('images: 1', 'prompts seen: 2')";
            relay.mirror().await.run(sql).await.len() >= 2
        })
        .await;

        let mut mirror = relay.mirror().await;
        let now = rows(&mut mirror).await;
        assert!(now.keys().eq(before.keys()));
        let mut added = Vec::new();
        for (session, (old_messages, _)) in &before {
            let messages = &now[session].0;
            let (old, new) = messages.split_at(old_messages.len());
            assert_keeps(&old.into(), &old_messages[..].into());
            assert_eq!(mirror.totals(session).await, (messages.len() as u64, tokens(messages)));
            let is_said = |row: &&Value| {
                row["type"] == "model" || row["metadata"]["message"]["source"]["kind"] == "user"
            };
            added.extend(new.iter().filter(is_said).map(|row| text(&row["content"])));
        }
        added.sort_unstable();
        assert_eq!(added, ["@count", "@images", "images: 1", "prompts seen: 2"]);
    }
}

#[tokio::test]
async fn a_new_mirror_gets_the_same_rows_from_the_journal() {
    for release in Release::all() {
        let (setup, _inbox) = release.install(Setup::without_dsh()).await;
        let stored = rows(&mut mirror_at(setup.folder(), "data/mirror.db").await).await;
        let relay = setup.set("mirror.url", "sqlite:new.db").start();
        relay.caught_up("mirror").await;
        let made = rows(&mut mirror_at(relay.folder(), "new.db").await).await;
        assert_keeps(&json!(made), &json!(stored));
    }
}

const FIRST_TURN: &str = "\
dsh-turn
  llm-call [prompts seen: 1]
  llm-call [session-title] [Scripted title]
";
const FINISHED: &str = "\
dsh-turn ERROR
  llm-call ERROR
dsh-turn
  llm-call
  tool:write [a.txt]
  llm-call [tool said…]
";
/// Each of these ends with the turn that was open, and that of the task which was queued.
const OPEN_AT_APPROVAL: &str = "\
dsh-turn WARNING
  llm-call
  tool:write [a.txt] ERROR
    approval:write WARNING
dsh-turn
  llm-call [prompts seen: 2]
";
const OPEN_AT_QUESTION: &str = "\
dsh-turn
  llm-call
  tool:present
  llm-call [tool said…]
dsh-turn WARNING
  llm-call
  tool:present
  tool:ask_user_question ERROR
dsh-turn
  llm-call [images: 1]
";

#[tokio::test]
async fn waiting_spans_are_sent_once_and_open_turns_are_completed() {
    for release in Release::all() {
        let langfuse = Receiver::start();
        let (setup, _inbox) = release.install(langfuse.as_langfuse_of(Setup::launching())).await;
        let (_relay, ann) = start_for("ann", setup);
        let gateway = text(&release.expected["gateway"]["session"]);
        let anns = ann.sessions().await.into_iter().find(|id| id != gateway).unwrap();
        let finished = text(&release.task("anonymous-finished")["contextId"]);
        assert_eq!(langfuse.tree(gateway, 1).await, FIRST_TURN);
        assert_eq!(langfuse.tree(finished, 3).await, [FIRST_TURN, FINISHED].concat());
        assert_eq!(langfuse.tree("chosen", 3).await, [FIRST_TURN, OPEN_AT_APPROVAL].concat());
        assert_eq!(langfuse.tree(&anns, 4).await, [FIRST_TURN, OPEN_AT_QUESTION].concat());

        let turn = async |session, name| {
            let is_its_turn = |span: &Span| {
                span.name == "dsh-turn"
                    && span.attributes["langfuse.trace.metadata.taskId"] == release.task(name)["id"]
            };
            langfuse.spans(session, 1).await.into_iter().find(is_its_turn).unwrap()
        };
        for (session, name) in [("chosen", "anonymous-asking"), (&anns, "ann-asking")] {
            let (span, entry) = (turn(session, name).await, release.entry(name));
            assert_eq!(span.get("metadata.endReason"), "interrupted");
            assert_eq!(span.get("input"), entry["message"]["parts"][0]["text"]);
            assert_eq!(span.get("user.id").as_str().unwrap_or_default(), entry["owner"]);
        }
        for name in ["ann-asking", "ann-queued"] {
            assert_eq!(turn(&anns, name).await.trace, release.expected["traceId"]);
        }
    }
}
