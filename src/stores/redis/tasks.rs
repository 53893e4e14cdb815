//! Tasks under dsh-a2a's keys, with an index beside them.
//!
//! A scope's index is one sorted set whose members are `filter|time|id`, so any page and its total
//! are one range of it. A hash has each task's entry, and another sorted set when it expires.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use redis::{AsyncCommands, Script, ScriptInvocation};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;
use tracing::warn;

use super::{Connection, Redis};
use crate::config;
use crate::domain::context::Namespace;
use crate::ids::{ContextId, TaskId};
use crate::stores::remote::{RemotePage, RemoteTask, RemoteTasks, Scope, Summary};
use crate::stores::{PAGE_BYTES, Query, StoreError};
use crate::time::Timestamp;

/// How long a record that dsh-a2a writes meanwhile can be missing from listings.
const TAKE_IN_EVERY: Duration = Duration::from_mins(10);
const KEYS_PER_SCAN: usize = 1000;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("tasks.lua")));
static COUNT_ROUND: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "if tonumber(redis.call('HGET', KEYS[1], 'rounds') or -1) >= tonumber(ARGV[1]) then
            redis.call('HSET', KEYS[1], 'rounds', ARGV[2])
        end",
    )
});

#[derive(Clone)]
pub struct RedisTasks {
    redis: Redis,
    prefix: String,
    ttl_seconds: u32,
    taken_in_at: Arc<Mutex<Option<Instant>>>,
}

impl RedisTasks {
    pub fn new(settings: &config::Redis) -> Result<Self, StoreError> {
        Ok(Self {
            redis: Redis::new(settings.url.expose())?,
            prefix: settings.key_prefix.clone(),
            ttl_seconds: settings.ttl_seconds,
            taken_in_at: Arc::default(),
        })
    }

    /// Writes, lists and removes a task with the real scripts, in a scope that no caller has.
    pub async fn check(mut self) -> Result<(), StoreError> {
        let id = uuid::Uuid::new_v4().to_string();
        let (namespace, task_id) = (Namespace::default(), TaskId::from(id.as_str()));
        let scope = Scope::of(&id, &namespace);
        // A scan of all keys could take long.
        (self.ttl_seconds, self.taken_in_at) = (60, Arc::new(Some(Instant::now()).into()));
        let task = RemoteTask::decode(
            json!({ "id": id, "contextId": id, "status": { "state": 2 } }).to_string().as_bytes(),
        )?;
        self.put(&scope, &task).await?;
        self.put(&scope, &task).await?;
        let query = Query {
            namespace,
            context_id: None,
            state: None,
            changed_since: None,
            after: None,
            limit: 1,
        };
        self.list(&scope, &query).await?;
        self.remove(&scope, &task_id).await?;
        self.remember(&id, 0).await?;
        let mut commands = redis::pipe();
        commands
            .del(self.relay_key(&id))
            .get(self.relay_key(&id))
            .cmd("SCAN")
            .arg(0)
            .arg("TYPE")
            .arg("string");
        Ok(commands.exec_async(&mut *self.redis.connection().await?).await?)
    }

    /// What comes before a task's id in its key: with the scope, and without if that applies.
    fn leads(&self, scope: &Scope) -> (String, Option<String>) {
        let unscoped = format!("{}:tasks:", self.prefix);
        (format!("{unscoped}{scope}:"), scope.includes_unscoped().then_some(unscoped))
    }

    fn index_key(&self, scope: &Scope, part: &str) -> String {
        format!("{}:index:{scope}:{part}", self.prefix)
    }

    fn relay_key(&self, relay_id: &str) -> String {
        format!("{}:relays:{relay_id}", self.prefix)
    }

    fn script(&self, operation: &str, scope: &Scope) -> ScriptInvocation<'static> {
        let (mut call, (scoped, unscoped)) = (SCRIPT.prepare_invoke(), self.leads(scope));
        call.key(&["order", "entries", "expiries"].map(|part| self.index_key(scope, part)));
        call.arg(operation).arg(scoped).arg(unscoped.unwrap_or_default());
        call
    }

    /// The first listing waits for the scan. Later ones only set it off now and then.
    async fn take_in_if_due(&self) -> Result<(), StoreError> {
        let mut taken_in_at = self.taken_in_at.lock().await;
        match *taken_in_at {
            Some(at) if at.elapsed() < TAKE_IN_EVERY => return Ok(()),
            Some(_) => {
                let store = self.clone();
                tokio::spawn(
                    async move { store.take_in().await.map_err(|error| warn!("{error}")) },
                );
            }
            None => self.take_in().await?,
        }
        *taken_in_at = Some(Instant::now());
        Ok(())
    }

    /// Indexes the records that dsh-a2a left.
    async fn take_in(&self) -> Result<(), StoreError> {
        let (mut redis, lead) = (self.redis.connection().await?, format!("{}:tasks:", self.prefix));
        let literal = |c: char| if c.is_alphanumeric() { c.to_string() } else { format!("\\{c}") };
        let pattern = lead.chars().map(literal).collect::<String>() + "*";
        let mut cursor = 0u64;
        loop {
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT").arg(KEYS_PER_SCAN);
            let keys: Vec<Vec<u8>>;
            (cursor, keys) = scan.arg("TYPE").arg("string").query_async(&mut *redis).await?;
            let keys: Vec<_> = keys.into_iter().flat_map(String::from_utf8).collect();
            let names = keys.iter().filter_map(|key| Some((key, name(key.strip_prefix(&lead)?))));
            self.take_in_keys(&mut redis, names.collect()).await?;
            if cursor == 0 {
                return Ok(());
            }
        }
    }

    async fn take_in_keys(
        &self,
        redis: &mut Connection<'_>,
        keys: Vec<(&String, (Scope, &str))>,
    ) -> Result<(), StoreError> {
        if keys.is_empty() {
            return Ok(());
        }
        let (mut lookups, mut reads, mut notes) = (redis::pipe(), redis::pipe(), redis::pipe());
        for (_, (scope, id)) in &keys {
            lookups.hget(self.index_key(scope, "entries"), id);
        }
        let entries: Vec<Option<String>> = lookups.query_async(&mut **redis).await?;
        // Revision 0 is dsh-a2a's, which may have changed the record since it was indexed.
        let is_foreign =
            |entry: &Option<String>| entry.as_ref().is_none_or(|e| e.starts_with("0|"));
        let foreign: Vec<_> = keys.iter().zip(entries).filter(|(_, e)| is_foreign(e)).collect();
        if foreign.is_empty() {
            return Ok(());
        }
        for ((key, _), _) in &foreign {
            reads.get(key);
        }
        let values: Vec<Option<Vec<u8>>> = reads.query_async(&mut **redis).await?;
        notes.load_script(&SCRIPT).ignore();
        for (((key, (scope, id)), _), json) in foreign.iter().zip(values) {
            if let Some(task) = json.and_then(|json| readable(&json, key)) {
                let mut note = self.script("take in", scope);
                notes.invoke_script(note.arg(id).arg(entry(&task.summary())).arg(key)).ignore();
            }
        }
        Ok(notes.query_async(&mut **redis).await?)
    }
}

#[async_trait]
impl RemoteTasks for RedisTasks {
    async fn put(&self, scope: &Scope, task: &RemoteTask) -> Result<(), StoreError> {
        let mut put = self.script("put", scope);
        put.arg(task.task.id.as_str()).arg(entry(&task.summary()));
        put.arg(task.encode_with_header()).arg(self.ttl_seconds);
        Ok(put.invoke_async(&mut *self.redis.connection().await?).await?)
    }

    async fn get(&self, scope: &Scope, task_id: &TaskId) -> Result<Option<RemoteTask>, StoreError> {
        let (scoped, unscoped) = self.leads(scope);
        // An id that begins with a scope would name another caller's key.
        let unscoped = unscoped.filter(|_| *task_id == name(task_id).1);
        let keys: Vec<_> =
            [scoped].into_iter().chain(unscoped).map(|lead| lead + task_id).collect();
        let mut redis = self.redis.connection().await?;
        let values: Vec<Option<Vec<u8>>> =
            redis::cmd("MGET").arg(keys).query_async(&mut *redis).await?;
        values.into_iter().flatten().next().map(|json| RemoteTask::decode(&json)).transpose()
    }

    async fn remove(&self, scope: &Scope, task_id: &TaskId) -> Result<(), StoreError> {
        let mut remove = self.script("remove", scope);
        remove.arg(task_id.as_str()).arg(*task_id == name(task_id).1);
        Ok(remove.invoke_async(&mut *self.redis.connection().await?).await?)
    }

    async fn list(&self, scope: &Scope, query: &Query) -> Result<RemotePage, StoreError> {
        self.take_in_if_due().await?;
        let context = query.context_id.iter().map(|id| format!("c{}", digest(id)));
        let filter: String = context.chain(query.state.map(|s| format!("s{}", s as u8))).collect();
        let oldest = format!("[{filter}|{}", sortable(query.changed_since.unwrap_or_default()));
        // `}` is the character after `|`.
        let newest = format!("({filter}}}");
        let mut from = query.after.as_ref().map_or(newest.clone(), |after| {
            format!("({filter}|{}|{}", sortable(after.timestamp), after.task_id)
        });
        let mut redis = self.redis.connection().await?;
        let (mut page, mut unreadable) = (RemotePage::default(), 0);
        // What cannot be read is made up for, as a short page would pass for the last.
        loop {
            let (mut call, wanted) = (self.script("page", scope), query.limit - page.tasks.len());
            call.arg(&oldest).arg(&newest).arg(&from).arg(wanted).arg(PAGE_BYTES);
            let found: Option<(u64, Vec<Vec<u8>>, bool, String)> =
                call.invoke_async(&mut *redis).await?;
            let Some((total, values, is_cut, last)) = found else { continue };
            for json in &values {
                match readable(json, "in a listing") {
                    Some(task) => page.tasks.push(task),
                    None => unreadable += 1,
                }
            }
            (page.total, page.is_cut, from) =
                (total.saturating_sub(unreadable), is_cut, format!("({last}"));
            let is_last = values.len() < wanted && !is_cut;
            if is_last || page.tasks.len() == query.limit || (is_cut && !page.tasks.is_empty()) {
                return Ok(page);
            }
        }
    }

    async fn remembers(&self, relay_id: &str, rounds: u64) -> Result<bool, StoreError> {
        let known: Option<u64> =
            self.redis.connection().await?.hget(self.relay_key(relay_id), "rounds").await?;
        Ok(known >= Some(rounds))
    }

    async fn remember(&self, relay_id: &str, rounds: u64) -> Result<(), StoreError> {
        Ok(self.redis.connection().await?.hset(self.relay_key(relay_id), "rounds", rounds).await?)
    }

    async fn count_round(&self, relay_id: &str, before: u64) -> Result<(), StoreError> {
        let mut call = COUNT_ROUND.key(self.relay_key(relay_id));
        Ok(call
            .arg(before)
            .arg(before + 1)
            .invoke_async(&mut *self.redis.connection().await?)
            .await?)
    }

    async fn probe(&self, relay_id: &str) -> Result<(), StoreError> {
        let mut redis = self.redis.connection().await?;
        Ok(redis.hset(self.relay_key(relay_id), "probedAt", Timestamp::now().0).await?)
    }

    fn pace(&self) -> Duration {
        Duration::ZERO
    }
}

/// The scope and the task id in what follows `tasks:` in a key.
fn name(rest: &str) -> (Scope, &str) {
    let scoped = rest.split_once(':').and_then(|(scope, id)| Some((Scope::parse(scope)?, id)));
    scoped.unwrap_or_else(|| (Scope::of("", &Namespace::default()), rest))
}

fn readable(json: &[u8], key: &str) -> Option<RemoteTask> {
    RemoteTask::decode(json).inspect_err(|error| warn!(key, "leaving out a record: {error}")).ok()
}

fn entry(task: &Summary) -> String {
    let (context, time) = (digest(&task.context_id), sortable(task.cursor().timestamp));
    format!("{}|{}|{context}|{time}", task.revision(), task.state() as u8)
}

fn digest(context_id: &ContextId) -> String {
    hex::encode(&Sha256::digest(context_id.as_str())[..16])
}

fn sortable(time: Timestamp) -> String {
    format!("{:019}", time.0.max(0))
}
