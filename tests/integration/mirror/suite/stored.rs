//! What becomes of rows and tables that are already there.

use super::{Suite, conversation};
use crate::support::*;

impl Suite {
    pub async fn the_plugins_rows_are_continued(&mut self) {
        // Prisma reads SQLite's times in all three of these spellings.
        let [first, second, third] = match self.db {
            Database::Sqlite(_) => {
                ["1767323045000", "'2026-01-02 03:04:06'", "'2026-01-02T03:04:08.000+00:00'"]
            }
            _ => ["'2026-01-02 03:04:05'", "'2026-01-02 03:04:06'", "'2026-01-02 03:04:08'"],
        };
        let calls = r#"[{"type":"tool-call","id":"c1","result":{"content":"kept"}}]"#;
        for (session, mark) in [("marked", "2"), ("unmarked", "1:2")] {
            let metadata =
                format!(r#"{{"dsh-storage:lastUsage":{{"key":"{mark}"}},"tenant":"acme"}}"#);
            let cuid = |n| format!("c{n}{session:0>23}");
            self.db.run(&format!(
                "INSERT INTO ai_chat_histories (id, session_id, title, message_count, total_tokens, first_message_at, last_message_at, metadata)
                 VALUES ('{}', '{session}', 'Theirs', 3, 105, {first}, {third}, '{metadata}')", cuid(0),
            )).await;
            self.db.run(&format!(
                r#"INSERT INTO ai_messages (id, session_id, type, content, thoughts, tool_calls, metadata, created_at) VALUES
                 ('{}', '{session}', 'user', 'hi', NULL, NULL, '{{"id":"u","seq":0,"rating":5}}', {first}),
                 ('{}', '{session}', 'model', '', '"early thought"', '{calls}', '{{"id":"a","seq":2}}', {second}),
                 ('{}', '{session}', 'tool', 'early row', NULL, '[{{"callId":"c1"}}]', '{{"id":"t","seq":3}}', {third})"#,
                cuid(1), cuid(2), cuid(3),
            )).await;
            let mut log = Log::new(session);
            log.user("u", "hi")
                .failed_attempt()
                .model("a", json!([call_block("c1")]))
                .event("step/end", json!({}));
            self.mirror(log.batch(..2)).await;
            self.mirror(log.failed_attempt().says("b", "new").batch(2..)).await;

            let (rows, rollup) =
                (self.db.messages(session).await, self.db.rollups(session).await[0].clone());
            assert_eq!((rows.len(), self.db.totals(session).await), (4, (4, 210)), "{session}");
            assert_eq!(
                (text(&rows[0]["id"]), &rows[0]["metadata"]["rating"]),
                (&*cuid(1), &json!(5))
            );
            assert_eq!(
                (text(&rows[1]["thoughts"]), text(&rows[1]["tool_calls"][0]["result"]["content"])),
                ("early thought", "kept")
            );
            assert_eq!((text(&rollup["id"]), text(&rollup["title"])), (&*cuid(0), "Theirs"));
            assert_eq!(rollup["first_message_at"], "2026-01-02 03:04:05");
            assert_eq!(
                (
                    text(&rollup["metadata"]["tenant"]),
                    &rollup["metadata"]["dsh-storage:token-baseline"]
                ),
                ("acme", &json!(105))
            );
        }
        // A relay that has lost its journal replays what an earlier one wrote.
        let before = self.db.outcome("whole").await;
        let other = Setup::without_dsh().set("mirror.url", &self.url).start();
        other.deliver(conversation("whole").batch(..)).await;
        other.caught_up("mirror").await;
        assert_eq!(self.db.outcome("whole").await, before);
    }

    pub async fn soft_deleted_rows_are_left_alone(&mut self) {
        let mut log = Log::new("deleted");
        self.mirror(log.model("a", json!([call_block("c1")])).batch(..)).await;
        for table in ["ai_messages", "ai_chat_histories"] {
            self.db.run(&format!("UPDATE {table} SET deleted_at = '2026-02-01 00:00:00' WHERE session_id = 'deleted'")).await;
        }
        let (rows, rollups) = (self.db.messages("deleted").await, self.db.rollups("deleted").await);
        self.mirror(log.result("c1", "late").says("b", "again").batch(..)).await;
        assert_eq!(self.db.messages("deleted").await[0], rows[0]);
        let (live, gone): (Vec<_>, Vec<_>) = self
            .db
            .rollups("deleted")
            .await
            .into_iter()
            .partition(|row| row["deleted_at"].is_null());
        assert_eq!((gone, &live[0]["message_count"]), (rollups, &json!(1)));
    }

    pub async fn archiving_closes_a_rollup(&mut self) {
        let mut log = conversation("archived");
        self.relay.deliver(log.batch(..)).await;
        let id = self.archive("archived").await["historyId"].take();
        assert!(self.db.messages("archived").await.iter().all(|row| row["history_id"] == id));
        assert_eq!(
            (self.db.totals("archived").await, self.archive("archived").await),
            ((3, 205), json!({"historyId": null}))
        );

        self.mirror(log.says("a3", "later").batch(..)).await;
        let rollups = self.db.rollups("archived").await;
        let counts = |archived| {
            rollups.iter().find(|row| (row["id"] == id) == archived).map(|row| &row["total_tokens"])
        };
        assert_eq!((counts(true), counts(false)), (Some(&json!(205)), Some(&json!(100))));

        // An archive that the plugin left unfinished is carried on in the same row.
        let flag =
            r#"UPDATE ai_chat_histories SET metadata = '{"dsh-storage:archive-in-progress":true}'"#;
        self.db.run(&format!("{flag} WHERE id = '{}'", text(&id))).await;
        assert_eq!(self.archive("archived").await["historyId"], id);
        let mut counts: Vec<_> = self
            .db
            .rollups("archived")
            .await
            .iter()
            .map(|row| row["message_count"].as_u64().unwrap())
            .collect();
        counts.sort_unstable();
        assert_eq!(counts, [0, 4]);
        assert!(!format!("{:?}", self.db.rollups("archived").await).contains("in-progress"));
    }

    pub async fn an_erased_context_or_caller_leaves_no_row(&mut self) {
        let mut own = Database::journal_of(&self.relay).await;
        let sessions = [("hers", "ann"), ("pruned", "ann"), ("namesakes", "Ann")];
        for (id, owner) in sessions {
            own.run(&format!(
                "INSERT INTO contexts VALUES ('{id}', '{owner}', '{id}', '', 'default', 0)"
            ))
            .await;
            self.mirror(conversation(id).batch(..)).await;
        }
        // As retention leaves it: only the rollup still says whose it was.
        own.run("DELETE FROM contexts WHERE session_id = 'pruned'").await;
        for (query, left) in [("caller=ann&contextId=x", 3), ("caller=ann", 1)] {
            self.relay.erase(query).await;
            for (index, (id, _)) in sessions.iter().rev().enumerate() {
                let rows =
                    (self.db.messages(id).await.is_empty(), self.db.rollups(id).await.is_empty());
                assert_eq!(rows, (index >= left, index >= left), "{id} after {query}");
            }
        }
    }

    pub async fn a_fresh_journal_reopens_no_closed_session(&mut self) {
        let other = Setup::without_dsh().set("mirror.url", &self.url).start();
        for session in ["shelved", "erased", "the-plugins"] {
            let mut log = conversation(session);
            log.failed_attempt();
            if session != "the-plugins" {
                log.event("session/title", json!({"title": "Renamed"}));
            }
            self.mirror(log.batch(..)).await;
            let set = |table, change| {
                format!("UPDATE {table} SET {change} WHERE session_id = '{session}'")
            };
            if session == "erased" {
                for table in ["ai_messages", "ai_chat_histories"] {
                    self.db.run(&set(table, "deleted_at = '2026-02-01 00:00:00'")).await;
                }
            } else {
                self.archive(session).await;
            }
            if session == "the-plugins" {
                let mark = r#"metadata = '{"dsh-storage:lastUsage":{"key":"11"}}'"#;
                self.db.run(&set("ai_chat_histories", mark)).await;
            }
            let before = self.db.outcome(session).await;
            for batch in [log.batch(..5), log.batch(5..)] {
                other.deliver(batch).await;
                other.caught_up("mirror").await;
            }
            assert_eq!(self.db.outcome(session).await, before, "{session}");

            log.failed_attempt()
                .says("a3", "later")
                .event("session/title", json!({"title": "Files"}));
            other.deliver(log.batch(..)).await;
            other.caught_up("mirror").await;
            let rollups = self.db.rollups(session).await;
            let live = rollups.iter().find(|row| row["message_count"] == 1).unwrap();
            assert_eq!(
                (rollups.len(), text(&live["title"]), &live["total_tokens"]),
                (2, "Files", &json!(105))
            );
        }
    }

    pub async fn a_schema_that_takes_no_rows_is_named_and_loses_nothing(&mut self) {
        self.relay.kill();
        self.db.run("DELETE FROM ai_messages").await;
        self.db.run("ALTER TABLE ai_messages ADD create_by VARCHAR(100) NOT NULL").await;
        self.relay.start_again();
        self.relay.deliver(Log::new("patient").says("a", "kept").batch(..)).await;
        eventually("the column is named", async || {
            self.relay.log().contains("ai_messages.create_by is NOT NULL")
        })
        .await;
        assert_eq!(self.relay.metric(r#"sink_lag_events{sink="mirror"}"#).await, 1.0);
        self.db.run("ALTER TABLE ai_messages DROP COLUMN create_by").await;
        self.relay.caught_up("mirror").await;
        assert_eq!(self.db.contents("patient", "model").await, ["kept"]);
    }
}
