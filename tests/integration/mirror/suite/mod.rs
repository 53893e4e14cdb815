//! One suite for every database. It drops the mirror's tables first.

mod events;
mod stored;

use reqwest::Method;

use crate::support::*;

struct Suite {
    relay: Relay,
    db: Database,
    url: String,
}

pub async fn suite(url: &str) {
    suite_on(Database::connect(url).await, url).await;
}

/// `url` is the relay's way to `db`.
pub async fn suite_on(mut db: Database, url: &str) {
    for table in ["ai_messages", "ai_chat_histories", "dsh_relay_cursors"] {
        db.run(&format!("DROP TABLE IF EXISTS {table}")).await;
    }
    let relay = Setup::without_dsh().set("mirror.url", url).start();
    let mut suite = Suite { relay, db, url: url.to_owned() };
    suite.keys_are_the_plugins_hashes().await;
    suite.a_conversation_becomes_the_plugins_rows().await;
    suite.repeats_and_any_order_give_the_same_rows().await;
    suite.a_reused_seq_is_a_new_event().await;
    suite.a_result_that_overtakes_its_call_is_kept().await;
    suite.subagents_are_named_and_forks_do_not_count_their_inheritance().await;
    suite.a_compaction_leaves_a_snapshot().await;
    suite.awkward_text_is_made_storable().await;
    suite.sessions_that_arrive_together_stay_apart().await;
    suite.a_row_that_still_fails_is_set_aside().await;
    suite.the_plugins_rows_are_continued().await;
    suite.soft_deleted_rows_are_left_alone().await;
    suite.archiving_closes_a_rollup().await;
    suite.an_erased_context_or_caller_leaves_no_row().await;
    suite.a_fresh_journal_reopens_no_closed_session().await;
    suite.a_schema_that_takes_no_rows_is_named_and_loses_nothing().await;
}

fn conversation(session_id: &str) -> Log {
    let old_result = json!({"type": "tool-result", "toolCallId": "c2", "content": [{"type": "text", "text": "no"}], "isError": true});
    let mut log = Log::new(session_id);
    log.event("turn/start", json!({"turn": 1}))
        .user("u1", "list")
        .event("assistant/chunk", json!({"text": "x"}));
    log.failed_attempt().model(
        "a1",
        json!([{"type": "reasoning", "text": "hmm"}, call_block("c1"), call_block("c2")]),
    );
    log.result("c1", "a.txt");
    log.event(
        "tool/result",
        json!({"message": {"content": [old_result]}, "error": {"name": "ToolError", "code": "X"}}),
    );
    log.event("novel/type", json!(7))
        .model("a2", json!([{"type": "text", "text": "one "}, {"type": "text", "text": "file"}]));
    log.event("session/title", json!({"title": "Files"})).event("turn/end", json!({"turn": 1}));
    log
}

impl Suite {
    async fn mirror(&self, body: impl ToString) {
        self.relay.deliver(body).await;
        self.relay.caught_up("mirror").await;
    }

    async fn archive(&self, session_id: &str) -> Value {
        let request =
            self.relay.request(Method::POST, &format!("/admin/sessions/{session_id}/archive"));
        request.send().await.unwrap().json::<Value>().await.unwrap()
    }
}
