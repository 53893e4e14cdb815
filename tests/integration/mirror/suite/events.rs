//! Which rows a session's events become.

use super::{Suite, conversation};
use crate::support::*;

impl Suite {
    pub async fn keys_are_the_plugins_hashes(&mut self) {
        for (session, id, key) in [
            ("s1", "m1", "0b21683114054405f12c469271809b05596c"),
            (
                "ctx-7f3a",
                "0b9c2f1e-5d4a-4c3b-9a8f-112233445566",
                "ebf4062641d89b5ff017d9f661266732cafc",
            ),
            ("会话 1", "é", "8daae64878ffb60e0f9e900a0fc7e104061f"),
        ] {
            self.mirror(Log::new(session).user(id, "hi").batch(..)).await;
            let rows =
                self.db.run(&format!("SELECT content FROM ai_messages WHERE id = '{key}'")).await;
            assert_eq!(rows, [[Some("hi".to_owned())]], "{session}");
        }
        // Some databases compare these two without case.
        self.mirror(Log::new("S1").says("m1", "other").batch(..)).await;
        assert_eq!((self.db.totals("s1").await, self.db.totals("S1").await), ((1, 0), (1, 100)));
    }

    pub async fn a_conversation_becomes_the_plugins_rows(&mut self) {
        let log = conversation("whole");
        self.mirror(log.batch(..)).await;
        let [user, calls, last] = &self.db.messages("whole").await[..] else {
            panic!("not three rows")
        };
        let metadata = json!({"id": "u1", "event": "user/message", "seq": 1, "sessionCreatedAt": START, "message": log.events[1]["data"]});
        let expected = json!({
            "session_id": "whole", "id": user["id"], "history_id": null, "type": "user", "content": "list", "model": null,
            "agent_id": "main", "created_at": "2026-01-02 03:04:06", "deleted_at": null,
            "thoughts": null, "tokens": null, "tool_calls": null, "metadata": metadata,
        });
        assert_eq!(*user, expected);
        assert_eq!(
            (&calls["type"], &calls["content"], &calls["model"]),
            (&json!("model"), &json!(""), &json!("flash"))
        );
        assert_eq!(calls["thoughts"], json!([{"content": "hmm", "thoughtSignature": "sig"}]));
        assert_eq!(calls["tokens"], log.events[4]["data"]["usage"]);
        assert_eq!(calls["metadata"]["source"], log.events[4]["data"]["message"]["source"]);
        let (mut first, mut second) = (call_block("c1"), call_block("c2"));
        first["result"] = json!({"type": "tool-result", "toolCallId": "c1", "content": [{"type": "text", "text": "a.txt"}], "isError": false});
        second["result"] = log.events[6]["data"]["message"]["content"][0].clone();
        second["error"] = json!({"name": "ToolError", "code": "X"});
        assert_eq!(calls["tool_calls"], json!([first, second]));
        assert_eq!((&last["content"], &last["tool_calls"]), (&json!("one file"), &Value::Null));

        assert_eq!(self.db.totals("whole").await, (3, 205));
        let rollup = &self.db.rollups("whole").await[0];
        let times = (text(&rollup["first_message_at"]), text(&rollup["last_message_at"]));
        assert_eq!(
            (text(&rollup["title"]), times),
            ("Files", ("2026-01-02 03:04:06", "2026-01-02 03:04:13"))
        );
        assert_eq!(
            rollup["metadata"]["dsh-storage:lastUsage"],
            json!({"key": "8", "input": 90, "output": 10})
        );
        assert_eq!(rollup["metadata"]["dsh-storage:token-baseline"], 0);
        if let Database::Sqlite(_) = self.db {
            let stored = self.db.run("SELECT min(created_at) FROM ai_messages").await;
            assert_eq!(stored[0][0].as_deref(), Some("2026-01-02T03:04:05.000+00:00"));
        }
    }

    pub async fn repeats_and_any_order_give_the_same_rows(&mut self) {
        let log = conversation("shuffled");
        for seq in [6, 10, 0, 0, 1, 3, 2, 4, 9, 5, 6, 8, 7] {
            self.mirror(log.batch(seq..=seq)).await;
        }
        assert_eq!(self.relay.deliver(json!([log.batch(..), log.batch(3..)])).await, 0);
        let mut outcomes = [self.db.outcome("whole").await, self.db.outcome("shuffled").await];
        for row in
            outcomes.iter_mut().flat_map(|(messages, rollups)| messages.iter_mut().chain(rollups))
        {
            (row["id"], row["session_id"]) = Default::default();
        }
        assert_eq!(outcomes[0], outcomes[1]);

        // A result that comes long after its call, in another batch.
        let mut log = Log::new("late");
        log.model("a", json!([call_block("call_100%")]));
        (0..8).for_each(|n| _ = log.model(&n.to_string(), json!([call_block(&format!("c{n}"))])));
        self.mirror(log.batch(..)).await;
        self.mirror(log.result("call_100%", "at last").batch(..)).await;
        assert_contains(&self.db.messages("late").await[0]["tool_calls"][0]["result"], "at last");
    }

    pub async fn a_reused_seq_is_a_new_event(&mut self) {
        let mut log = Log::new("crashed");
        self.mirror(log.user("u", "hi").says("lost", "first life").batch(..)).await;
        log.events.pop();
        self.mirror(log.says("kept", "second life").with("time", json!(START + 60_000)).batch(..))
            .await;
        assert_eq!(self.db.contents("crashed", "model").await, ["first life", "second life"]);
        assert_eq!(self.db.totals("crashed").await, (3, 200));
    }

    pub async fn a_result_that_overtakes_its_call_is_kept(&mut self) {
        let mut log = Log::new("overtaken");
        self.mirror(log.user("u", "hi").says("a", "first").says("b", "life").batch(..)).await;
        log.events.truncate(1);
        log.model("c", json!([call_block("c1")])).with("time", json!(START + 60_000));
        self.mirror(log.result("c1", "early").batch(2..)).await;
        self.mirror(log.batch(1..2)).await;
        assert_contains(
            &self.db.messages("overtaken").await[2]["tool_calls"][0]["result"],
            "early",
        );
    }

    pub async fn subagents_are_named_and_forks_do_not_count_their_inheritance(&mut self) {
        let mut log = Log::new("child");
        log.header = json!({"id": "child", "createdAt": START + 1500, "parentSession": "whole", "origin": "subagent", "isSeeded": true});
        log.user("u", "inherited")
            .says("a", "inherited")
            .event("session/end-seed", json!({"inherited": true}));
        self.mirror(log.says("b", "own").batch(..)).await;
        assert_eq!(
            (&self.db.messages("child").await[0]["agent_id"], self.db.totals("child").await),
            (&json!("child"), (1, 100))
        );
        assert_eq!(
            self.db.rollups("child").await[0]["metadata"]["dsh-storage:parentSessionId"],
            "whole"
        );
    }

    pub async fn a_compaction_leaves_a_snapshot(&mut self) {
        let replacing = |start, end| json!({"op": "replace", "startSeq": start, "endSeq": end});
        let mut log = Log::new("compacted");
        log.event("system/message", json!({"message": {"role": "system", "content": []}}));
        log.user("u1", "old").says("a1", "old").user("u2", "recent");
        log.model("a2", json!([{"type": "reasoning", "text": "hmm"}, call_block("c1")]))
            .result("c1", "long");
        log.result("c1", "pruned").with("surfaceOp", replacing(5, 5)).result("stray", "?");
        log.user("u3", "summary").with("surfaceOp", replacing(1, 2));
        log.event("compaction/end", json!({"compactionId": "failed", "error": "no"}));
        self.mirror(log.event("compaction/end", json!({"compactionId": "k1"})).batch(..)).await;

        let rows = self.db.messages("compacted").await;
        let snapshot = rows.last().unwrap();
        let stray = r#"{"type":"tool-result","toolCallId":"stray","content":[{"type":"text","text":"?"}],"isError":false}"#;
        let response = json!({"output": [{"type": "text", "text": "pruned"}], "isError": false});
        let history = json!([
            {"role": "user", "parts": [{"text": "summary"}, {"text": "recent"}]},
            {"role": "model", "parts": [
                {"text": "hmm", "thought": true, "thoughtSignature": "sig"},
                {"functionCall": {"id": "c1", "name": "bash", "args": {"command": "ls"}}},
            ]},
            {"role": "user", "parts": [
                {"functionResponse": {"id": "c1", "name": "bash", "response": response}},
                {"text": format!("[Recorded DSH tool-result data]\n{stray}")},
            ]},
        ]);
        assert_eq!(serde_json::from_str::<Value>(text(&snapshot["content"])).unwrap(), history);
        assert_eq!(
            (text(&snapshot["type"]), text(&snapshot["model"])),
            ("utility_compressor", "agent-history-provider-summarizer")
        );
        assert_eq!(
            (&snapshot["metadata"]["id"], &snapshot["metadata"]["newHistoryLength"]),
            (&json!("k1"), &json!(3))
        );
        assert!(snapshot["metadata"]["incomplete"].is_null());
        assert_contains(&rows[3]["tool_calls"], "long");
        assert_eq!((rows.len(), self.db.totals("compacted").await), (6, (5, 200)));
    }

    pub async fn awkward_text_is_made_storable(&mut self) {
        let id = "long".repeat(50);
        let mut log = Log::new(&id);
        log.user("u", "nul \0 lone LONE '; DROP TABLE ai_messages; -- 😀");
        log.model("a", json!([{"type": "tool-call", "id": "c", "deep\0": "DEEP"}]));
        log.event("session/title", json!({"title": "t".repeat(300)}));
        let deep = "[".repeat(500) + "1e999" + &"]".repeat(500);
        self.mirror(
            log.batch(..).to_string().replace("LONE", "\\ud83d").replace("\"DEEP\"", &deep),
        )
        .await;

        let stored = self
            .db
            .run("SELECT session_id FROM ai_chat_histories WHERE session_id LIKE 'longlong%'")
            .await;
        let stored = stored[0][0].clone().unwrap();
        let rows = self.db.messages(&stored).await;
        assert_eq!(
            (stored.len(), text(&rows[0]["content"])),
            (100, "nul \u{fffd} lone \u{fffd} '; DROP TABLE ai_messages; -- 😀")
        );
        assert_eq!(rows[1]["tool_calls"][0]["deep\u{fffd}"].to_string().replace('"', ""), deep);
        assert_eq!(text(&self.db.rollups(&stored).await[0]["title"]), "t".repeat(254) + "…");
    }

    /// They share statements, and on PostgreSQL their values are in arrays.
    pub async fn sessions_that_arrive_together_stay_apart(&mut self) {
        let ids = ["pair", "PAIR", "NULL", r#"a","b"#, "{c}"];
        let texts = ["NULL", r#"\","x\"#, "", " {1,2} ", r#"\\"\n"#];
        let mut logs = ids.map(Log::new);
        for id in ["first", "second"] {
            let say = |(log, text): (&mut Log, _)| log.user(id, text).batch(..);
            self.mirror(Value::from_iter(logs.iter_mut().zip(texts).map(say))).await;
        }
        for (id, said) in ids.into_iter().zip(texts) {
            let rows = self.db.messages(id).await;
            assert_eq!(Vec::from_iter(rows.iter().map(|row| text(&row["content"]))), [said; 2]);
            assert_eq!(self.db.totals(id).await, (2, 0), "{id}");
        }
    }

    pub async fn a_row_that_still_fails_is_set_aside(&mut self) {
        self.db.run(match self.db {
            Database::Sqlite(_) => "CREATE TRIGGER picky BEFORE INSERT ON ai_messages WHEN new.content = 'poison' BEGIN SELECT RAISE(ABORT, 'picky'); END",
            _ => "ALTER TABLE ai_messages ADD CONSTRAINT picky CHECK (content <> 'poison')",
        }).await;
        self.mirror(
            Log::new("picky")
                .user("u", "hi")
                .says("a", "before")
                .says("b", "poison")
                .says("c", "after")
                .batch(..),
        )
        .await;
        assert_eq!(self.db.contents("picky", "model").await, ["before", "after"]);
        assert_eq!(self.db.totals("picky").await, (3, 300));
        let listed: Value = self.relay.fetch("/admin/set-aside").await.json().await.unwrap();
        assert_eq!((items(&listed).len(), text(&listed[0]["sessionId"])), (1, "picky"), "{listed}");
        assert_contains(&listed[0]["problem"], "picky");
        assert_contains(&listed[0]["content"], "poison");
    }
}
