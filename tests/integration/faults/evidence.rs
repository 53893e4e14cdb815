//! What is there after the storm. All but the tasks is read past the relay, from where it is kept.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::ledger::Promises;
use super::stage::Stage;
use super::storm::{Fault, Outage};
use crate::support::*;

#[derive(Clone, Default)]
pub struct Evidence {
    pub dsh_kills: Vec<i64>,
    /// By task id, as are the next two.
    pub tasks: BTreeMap<String, Value>,
    pub in_redis: BTreeMap<String, Value>,
    pub last_pushed: BTreeMap<String, Value>,
    pub files: BTreeSet<PathBuf>,
    /// By session id: dsh's own logs, and those that were sent as webhooks.
    pub logs: BTreeMap<String, Vec<Value>>,
    pub rows: Vec<Value>,
    pub rollups: Vec<Value>,
    /// By id, so a batch that was sent again counts once.
    pub spans: BTreeMap<String, Span>,
}

impl Evidence {
    pub async fn gather(stage: &Stage, promises: &Promises, outages: &[Outage]) -> Self {
        let kills = outages.iter().filter(|outage| outage.fault == Fault::Dsh);
        let mut found = Self { dsh_kills: kills.map(|kill| kill.at).collect(), ..Self::default() };
        for promise in &promises.tasks {
            let id = &promise.id;
            found.tasks.insert(id.clone(), stage.relay.get(&json!({"id": id})).await);
            let letter = promise.push.as_ref().and_then(|path| stage.inbox.taken(path).pop());
            found.last_pushed.extend(letter.map(|letter| (id.clone(), letter.body)));
            let is_written = |file: &PathBuf| std::fs::read(file).is_ok_and(|it| it == b"written");
            found.files.extend(promise.file.clone().filter(is_written));
        }
        for key in stage.redis.run::<Vec<String>>(&["KEYS", "a2a:tasks:*"]) {
            let task: Value =
                serde_json::from_str(&stage.redis.run::<String>(&["GET", &key])).unwrap();
            found.in_redis.insert(text(&task["id"]).to_owned(), task);
        }
        let sessions = stage.dsh.call("session/list", json!({"_request": {}})).await;
        for id in items(&sessions["items"]).iter().map(|session| text(&session["sessionId"])) {
            found.logs.insert(id.to_owned(), stage.dsh.log(id).await);
        }
        for log in &promises.webhooks {
            found.logs.insert(text(&log.header["id"]).to_owned(), log.events.clone());
        }
        let mut mirror = Database::connect(&stage.postgres.url()).await;
        mirror.run("BEGIN ISOLATION LEVEL REPEATABLE READ").await;
        found.rows = table(&mut mirror, "ai_messages").await;
        found.rollups = table(&mut mirror, "ai_chat_histories").await;
        let spans = stage.receiver.state().spans.clone();
        found.spans = spans.into_iter().map(|span| (span.id.clone(), span)).collect();
        found
    }

    pub fn summary(&self) -> String {
        let count = |wanted| self.tasks.values().filter(|task| state(task) == wanted).count();
        let [completed, canceled, failed] = ["COMPLETED", "CANCELED", "FAILED"].map(count);
        let (pushes, files) = (self.last_pushed.len(), self.files.len());
        let (sessions, rows, spans) = (self.logs.len(), self.rows.len(), self.spans.len());
        format!(
            "{completed} tasks completed, {canceled} canceled, {failed} interrupted, {pushes} pushed, \
             {files} files, {sessions} sessions, {rows} rows, {spans} spans"
        )
    }
}

async fn table(mirror: &mut Database, name: &str) -> Vec<Value> {
    // The relay makes its tables when it first reaches the database.
    if mirror.run(&format!("SELECT to_regclass('{name}')::text")).await[0][0].is_none() {
        return Vec::new();
    }
    let rows = mirror.run(&format!("SELECT to_jsonb(t)::text FROM {name} t")).await;
    rows.iter().map(|row| serde_json::from_str(row[0].as_ref().unwrap()).unwrap()).collect()
}
